//! Finding damaged files in the store.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::Store;
use crate::disk::{private_file_in, replace, temporary_in};
use crate::error::Context;
use crate::layer::merge::Merge;
use crate::oci::Digest;
use crate::store::catalog::{Record, read_image};
use crate::store::index::is_patch;
use crate::store::{IMAGES, SCRATCH};

/// A file of the store that is not what it should be.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Damage {
    /// The image's record, its index, or a layer's blob.
    pub path: PathBuf,
    /// What is wrong, and the way out.
    pub cause: String,
    /// Whether it has been put right.
    pub repaired: bool,
}

impl Store {
    /// Rebuilds the digest of each layer, and the index, of the image `name` or else of all images.
    /// With `repair`, a damaged index is written anew.
    pub fn verify(&self, name: Option<&str>, repair: bool) -> io::Result<Vec<Damage>> {
        let _lock = self.lock_to_read()?;
        let damage = |path, cause| Damage { path, cause, repaired: false };
        let (mut found, mut configs) = (Vec::new(), Vec::new());
        if let Some(name) = name {
            configs.push(self.described(name)?);
        } else {
            for path in self.files_in(IMAGES)? {
                match read_image(&path).if_there() {
                    Ok(image) => configs.extend(image),
                    Err(error) => found.push(damage(path, error.to_string())),
                }
            }
        }
        let mut is_sound = HashMap::new();
        for (Record { name, manifest, .. }, config) in configs {
            if self.if_unfinished(manifest)?.is_some() {
                tracing::warn!(
                    "{name} has not arrived in full, so it is checked only as it is read"
                );
                continue;
            }
            let ids = config.diff_ids();
            for &id in ids {
                is_sound.entry(id).or_insert_with(|| {
                    for (path, error) in self.damaged_originals(id) {
                        found.push(damage(path, format!("a pulled layer of {name}: {error}")));
                    }
                    let Err(error) = self.rebuild(id, io::sink()) else { return true };
                    let [blob, _] = self.layer_paths(id);
                    found.push(damage(blob, format!("a layer of {name}: {error}")));
                    false
                });
            }
            if ids.iter().all(|id| is_sound[id]) {
                found.extend(self.verify_index(&name, ids, repair)?);
            }
        }
        Ok(found)
    }

    fn verify_index(&self, name: &str, ids: &[Digest], repair: bool) -> io::Result<Option<Damage>> {
        let chain = Digest::chains(ids)[ids.len()];
        let path = self.index_of(chain)?;
        let merge = self.merge_of(ids)?;
        let fresh = match repair {
            true => temporary_in(&self.root.join(SCRATCH))?,
            false => private_file_in(&std::env::temp_dir())?,
        };
        merge.write(fresh.as_file())?;
        if let Some(stored) = open_whole(&path)?
            && are_equal(&stored, fresh.as_file()).at(&path)?
        {
            return Ok(None);
        }
        if repair {
            replace(&self.index_path(chain), fresh)?;
        }
        let cause = format!("the index of {name} is not what its layers give");
        Ok(Some(Damage { path, cause, repaired: repair }))
    }
}

/// A patch is compared as the whole index that it stands for.
fn open_whole(index: &Path) -> io::Result<Option<File>> {
    if !is_patch(index) {
        return File::open(index).if_there().at(index);
    }
    let Some(merge) = Merge::read(index)? else { return Ok(None) };
    let whole = tempfile::tempfile()?;
    merge.write(&whole).map(|()| Some(whole))
}

fn are_equal(a: &File, b: &File) -> io::Result<bool> {
    const CHUNK: usize = 1 << 16;
    let (size, mut ours, mut theirs) = (a.metadata()?.len(), vec![0; CHUNK], vec![0; CHUNK]);
    if size != b.metadata()?.len() {
        return Ok(false);
    }
    for offset in (0..size).step_by(CHUNK) {
        let length = (size - offset).min(CHUNK as u64) as usize;
        a.read_exact_at(&mut ours[..length], offset)?;
        b.read_exact_at(&mut theirs[..length], offset)?;
        if ours != theirs {
            return Ok(false);
        }
    }
    Ok(true)
}
