//! The upper and work folder that plyfs makes where they are missing.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plyfs_host::remove_tree;
use plyfs_overlay::{Bases, Config, resemble, stand_for};
use rustix::io::Errno;

use super::image;

/// The folders made for one mount. They are removed again unless it succeeds.
#[must_use]
pub struct Created {
    /// Parents first.
    folders: Vec<PathBuf>,
    work: Option<PathBuf>,
}

impl Created {
    /// Creates the upper and work folder of a checked `config`, where they are missing, and ties an
    /// unused upper to the top lower. A user namespace may lack that folder's group and the ids in
    /// its ACLs, so call this before entering one.
    pub fn missing_folders(config: &Config) -> Result<Self> {
        let mut created = Self { folders: Vec::new(), work: None };
        let (Some(upper), Some(work)) = (&config.upper, &config.work) else { return Ok(created) };
        let is_new = created.create(upper)?;
        created.work = created.create(work)?.then(|| work.clone());
        set_up(upper, is_new, config)
            .with_context(|| format!("cannot set up upper layer {upper:?}"))?;
        Ok(created)
    }

    /// For a job on an upper that exists, which stays as it is.
    pub fn missing_work(config: &Config) -> Result<Self> {
        let mut created = Self { folders: Vec::new(), work: None };
        if let Some(work) = &config.work {
            created.work = created.create(work)?.then(|| work.clone());
        }
        Ok(created)
    }

    pub fn keep(mut self) {
        self.folders.clear();
        self.work = None;
    }

    /// Returns whether `path` was missing.
    fn create(&mut self, path: &Path) -> Result<bool> {
        if path.exists() {
            return Ok(false);
        }
        if let Some(parent) = path.parent() {
            self.create(parent)?;
        }
        match fs::create_dir(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
            made => made.with_context(|| format!("cannot create {path:?}"))?,
        }
        self.folders.push(path.into());
        Ok(true)
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        for folder in self.folders.iter().rev() {
            // A mount that raced with ours may have won these folders.
            let Some(_lock) = File::open(folder).ok().filter(|dir| dir.try_lock().is_ok()) else {
                return;
            };
            let removed = match self.work.as_ref() == Some(folder) {
                true => remove_tree(folder),
                false => fs::remove_dir(folder),
            };
            if let Err(error) = removed {
                tracing::warn!("cannot remove {folder:?} again: {error}");
            }
        }
    }
}

/// The merged root shows the upper's mode and owner, and new entries inherit from it. So an upper
/// that plyfs may create takes after the top lower. One in `upperdir=` stays, as with the kernel.
fn set_up(upper: &Path, is_new: bool, config: &Config) -> Result<()> {
    let is_machine = config.crosses_mounts && config.lowers.first().is_some_and(|top| top == "/");
    let resemble = if is_machine { stand_for } else { resemble };
    if is_new && config.image.is_some() {
        image::disinherit(upper)?;
        image::resemble(upper, &image::root_of(config)?, config)?;
    } else if is_new {
        resemble(upper, &config.lowers[0])?;
    }
    // The backend says what is wrong with an upper that is in use, or that cannot hold markers.
    let is_excused = |error: &plyfs_overlay::Error| {
        [Errno::ACCESS, Errno::PERM, Errno::NOTSUP, Errno::ROFS].iter().any(|&it| error.is(it))
    };
    let lock = File::open(upper).ok().filter(|dir| dir.try_lock().is_ok());
    if lock.is_none() || config.flags.read_only {
        return Ok(());
    }
    match Bases::is_unused(config) {
        Ok(true) => {}
        Err(error) if !is_excused(&error) => return Err(error.into()),
        _ => return Ok(()),
    }
    if !is_new && config.create_upper && config.image.is_none() {
        resemble(upper, &config.lowers[0])?;
    }
    Bases::bind(config).or_else(|error| if is_excused(&error) { Ok(()) } else { Err(error.into()) })
}
