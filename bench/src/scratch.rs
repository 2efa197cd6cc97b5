//! The benchmark's directory: held by one run at a time, with fresh directories for every mount.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags, syncfs};

pub(crate) struct Scratch {
    home: PathBuf,
    sites: PathBuf,
    lock: File,
}

/// Where one mount lives.
pub(crate) struct Site {
    pub(crate) upper: PathBuf,
    pub(crate) work: PathBuf,
    pub(crate) merged: PathBuf,
    pub(crate) log: PathBuf,
}

impl Scratch {
    pub(crate) fn claim(dir: &Path) -> Result<Self> {
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let home = dir.canonicalize()?;
        ensure!(
            home.to_str().is_some_and(|text| !text.contains([',', ':', '\\', '"'])),
            "{} cannot stand in every contender's mount options; choose a plainer --dir",
            home.display()
        );
        let lock = File::open(&home)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            eprintln!("waiting for another run in {}", home.display());
        }
        lock.lock()?;

        let sites = home.join("plyfs-bench-mounts");
        if sites.exists() {
            fs::remove_dir_all(&sites).context("cannot clear what an interrupted run left")?;
        }
        fs::create_dir(&sites)
            .with_context(|| format!("cannot write in {}; choose another --dir", home.display()))?;
        // ext4 without a journal steps over recently freed inodes one by one, so one trial's deletes
        // would slow the next one's creates. This hint gives each site a block group of its own.
        // Other filesystems refuse it and do not need it.
        let handle = File::open(&sites)?;
        let _ =
            ioctl_getflags(&handle).and_then(|old| ioctl_setflags(&handle, old | IFlags::TOPDIR));
        Ok(Self { home, sites, lock })
    }

    pub(crate) fn home(&self) -> &Path {
        &self.home
    }

    pub(crate) fn new_site(&self) -> Result<Site> {
        let root = tempfile::tempdir_in(&self.sites)?.keep();
        let site = Site {
            upper: root.join("upper"),
            work: root.join("work"),
            merged: root.join("merged"),
            log: root.join("log"),
        };
        for dir in [&site.upper, &site.work, &site.merged] {
            fs::create_dir(dir)?;
        }
        Ok(site)
    }

    /// Writes out the backing filesystem's dirty data.
    pub(crate) fn sync(&self) -> Result<()> {
        syncfs(&self.lock).context("cannot sync the backing filesystem")
    }
}

impl Site {
    /// Frees the upper's space. The rest stays until the run ends, so that its block group counts
    /// as taken.
    pub(crate) fn discard(self) -> Result<()> {
        fs::remove_dir_all(&self.upper).context("cannot delete the upper")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.sites) {
            eprintln!("warning: cannot delete {}: {error}", self.sites.display());
        }
    }
}
