//! The benchmark's directory: held by one run at a time, with fresh directories for every mount.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags, syncfs};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

pub(crate) struct Scratch {
    home: PathBuf,
    sites: PathBuf,
    /// A tmpfs, for the work that asks for one.
    memory: PathBuf,
    lock: File,
}

/// Where one mount lives.
pub(crate) struct Site {
    /// Layers between the upper and the corpus, topmost first.
    pub(crate) lowers: Vec<PathBuf>,
    pub(crate) upper: PathBuf,
    pub(crate) work: PathBuf,
    pub(crate) merged: PathBuf,
    pub(crate) snapshots: PathBuf,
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
        let memory = sites.join("tmpfs");
        fs::create_dir(&memory)?;
        mount("tmpfs", &memory, "tmpfs", MountFlags::empty(), None)
            .context("cannot mount a tmpfs")?;
        Ok(Self { home, sites, memory, lock })
    }

    pub(crate) fn home(&self) -> &Path {
        &self.home
    }

    /// A folder that lasts until the run ends.
    pub(crate) fn new_folder(&self, on_tmpfs: bool) -> Result<PathBuf> {
        Ok(tempfile::tempdir_in(if on_tmpfs { &self.memory } else { &self.sites })?.keep())
    }

    pub(crate) fn new_site(&self, on_tmpfs: bool) -> Result<Site> {
        let root = self.new_folder(on_tmpfs)?;
        let site = Site {
            lowers: Vec::new(),
            upper: root.join("upper"),
            work: root.join("work"),
            merged: root.join("merged"),
            snapshots: root.join("snapshots"),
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
        if self.snapshots.exists() {
            fs::remove_dir_all(&self.snapshots).context("cannot delete the snapshots")?;
        }
        fs::remove_dir_all(&self.upper).context("cannot delete the upper")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let unmounted = unmount(&self.memory, UnmountFlags::DETACH).map_err(Into::into);
        if let Err(error) = unmounted.and_then(|()| fs::remove_dir_all(&self.sites)) {
            eprintln!("warning: cannot delete {}: {error}", self.sites.display());
        }
    }
}
