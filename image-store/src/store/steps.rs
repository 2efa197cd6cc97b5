//! The cache of build steps.
//!
//! Each is one file, named by its key: a line of JSON, the configuration of the image that the step
//! made, and then its output. The file's time is that of its last use.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::disk::{disk_space, exists, replace, sync_folder, temporary_in};
use crate::error::{Context, refuse};
use crate::lock::FolderLock;
use crate::oci::{Config, Digest};
use crate::store::{SCRATCH, STEPS, catalog};
use crate::{Imported, Pruned, StepKey, Store};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    #[serde(default)]
    id: Digest,
    #[serde(default)]
    config_bytes: u64,
}

/// What the cache has for a key.
pub enum Lookup {
    /// The step's image, which now has the name that was asked for, and its output.
    Hit(Imported, BufReader<File>),
    /// The step is ours to run.
    Miss(StepClaim),
}

/// While this is held, others who want the same step wait for it.
pub struct StepClaim {
    store: Store,
    path: PathBuf,
    _lock: FolderLock,
}

/// How much of the cache [`Store::prune_with`] keeps. By default, that is all.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CacheLimits {
    /// The disk space that steps may take, beyond that of the images with names.
    pub bytes: Option<u64>,
    /// How long a step may go unused.
    pub age: Option<Duration>,
}

impl Store {
    /// Gives `name` to the image that the step `key` made. If another process is running that step,
    /// this calls `announce` and waits for it.
    pub fn look_up_step(
        &self,
        key: &StepKey,
        name: &str,
        announce: impl FnOnce(),
    ) -> io::Result<Lookup> {
        let (name, key) = (catalog::canonical(name)?, key.digest().hex());
        let path = self.root.join(STEPS).join(&key);
        if let Some(hit) = self.reuse(&path, name)? {
            return Ok(hit);
        }
        let _lock = FolderLock::wait_for_part(&self.folder(STEPS)?, &key, announce)?;
        let hit = self.reuse(&path, name)?;
        Ok(hit.unwrap_or_else(|| Lookup::Miss(StepClaim { store: self.clone(), path, _lock })))
    }

    fn reuse(&self, path: &Path, name: &str) -> io::Result<Option<Lookup>> {
        let _lock = self.lock_to_read()?;
        let Some((config, output)) = self.read_step(path)? else { return Ok(None) };
        output.get_ref().set_modified(SystemTime::now()).at(path)?;
        Ok(Some(Lookup::Hit(self.set_name(name, &config, None)?, output)))
    }

    /// `None` also if it is damaged, or if a plyfs that knew no cache has pruned its image.
    fn read_step(&self, path: &Path) -> io::Result<Option<(Config, BufReader<File>)>> {
        let Some(file) = File::open(path).if_there().at(path)? else { return Ok(None) };
        let (mut file, mut line, mut bytes) = (BufReader::new(file), Vec::new(), Vec::new());
        file.read_until(b'\n', &mut line).at(path)?;
        let header = serde_json::from_slice::<Header>(&line).ok();
        if header.as_ref().is_some_and(|header| header.version > VERSION) {
            return Err(refuse(format_args!("{path:?} was written by a newer plyfs; use that")));
        }
        let length = header.as_ref().map_or(0, |header| header.config_bytes);
        file.by_ref().take(length).read_to_end(&mut bytes).at(path)?;
        if header.is_none_or(|header| header.id != Digest::of(&bytes)) {
            tracing::warn!("the cached step {path:?} is damaged, and is not used");
            return Ok(None);
        }
        let config = Config::parse(bytes).at(path)?;
        Ok(exists(&self.index_of(config.chain())?)?.then_some((config, file)))
    }

    /// Removes the steps beyond `limits`, and adds the files of the others to `needed`.
    pub(crate) fn prune_steps(
        &self,
        limits: CacheLimits,
        needed: &mut HashSet<PathBuf>,
        pruned: &mut Pruned,
    ) -> io::Result<()> {
        let used =
            |path: PathBuf| Ok((path.metadata().and_then(|it| it.modified()).at(&path)?, path));
        let mut steps =
            self.files_in(STEPS)?.into_iter().map(used).collect::<io::Result<Vec<_>>>()?;
        steps.sort_by_key(|&(used, _)| Reverse(used));
        for (used, path) in steps {
            let is_recent = limits.age.is_none_or(|age| used.elapsed().unwrap_or_default() <= age);
            if let Some((config, _)) = self.read_step(&path)?.filter(|_| is_recent) {
                let mut files = self.files_of(&config, None)?;
                files.retain(|file| !needed.contains(file));
                let sizes = files.iter().chain([&path]).map(|file| disk_space(file));
                let total = pruned.cache_bytes + sizes.sum::<io::Result<u64>>()?;
                if limits.bytes.is_none_or(|most| total <= most) {
                    (pruned.cache_bytes, pruned.cached_steps) = (total, pruned.cached_steps + 1);
                    needed.extend(files);
                    continue;
                }
            }
            pruned.bytes += disk_space(&path)?;
            fs::remove_file(&path).at(&path)?;
            pruned.steps += 1;
        }
        if pruned.steps > 0 { sync_folder(&self.root.join(STEPS)) } else { Ok(()) }
    }
}

impl StepClaim {
    /// A file without a name, on the store's disk, in which the step's output can wait.
    pub fn spool(&self) -> io::Result<File> {
        let folder = self.store.root.join(STEPS);
        tempfile::tempfile_in(&folder).at(&folder)
    }

    /// Caches the step. `image` is what [`Store::commit`] has just returned.
    pub fn keep(self, image: &Imported, output: &mut impl Read) -> io::Result<()> {
        let _lock = self.store.lock_to_read()?;
        let (id, config_bytes) = (Digest::of(&image.config), image.config.len() as u64);
        let header = serde_json::to_vec(&Header { version: VERSION, id, config_bytes })?;
        let mut file = temporary_in(&self.store.root.join(SCRATCH))?;
        file.write_all(&[&header, &b"\n"[..], &image.config].concat())?;
        io::copy(output, &mut file)?;
        replace(&self.path, file)
    }
}
