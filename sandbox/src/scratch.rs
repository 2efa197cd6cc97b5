//! A run's temporary folder, and the clearing of those that killed runs have left.
//!
//! A folder may be cleared once nobody holds its lock, if it has the file [`DISPOSABLE`].

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use plyfs_fusefs::IfBusy;
use plyfs_host::{Device, FileKind, mount_table, remove_tree};
use plyfs_overlay::Config;
use rustix::fs::{Mode, OFlags, XattrFlags, setxattr};

use crate::{Backend, sys};

const PREFIX: &str = "plyfs-run-";
/// It holds the folder's device and inode number. Through another run's view those differ, and
/// the lock does not show.
const DISPOSABLE: &str = "disposable";
const SHARED_MEMORY: &str = "/dev/shm";
/// The folders that the view, and the working folder's own overlay, are mounted on.
const MOUNTPOINTS: [&str; 2] = ["view", "folder"];

/// What a temporary folder is stored on.
#[derive(Clone)]
pub enum Medium {
    /// The filesystem that it lies in.
    Disk,
    /// A tmpfs with these options. That takes the right to mount.
    Memory(CString),
}

/// A private folder that can hold an upper. It is removed, with all in it, when dropped.
pub struct Scratch {
    path: PathBuf,
    lock: File,
    medium: Medium,
    is_kept: bool,
}

impl Scratch {
    /// Finds a place outside the lowers of `config`. No place is outside `/`.
    pub fn outside(config: &Config, medium: &Medium, backend: Backend) -> Result<Self> {
        let mut reasons = Vec::new();
        // In a container it is too small to hold the changes itself.
        let is_fit =
            |place: &PathBuf| place != SHARED_MEMORY || matches!(medium, Medium::Memory(_));
        for place in places().into_iter().filter(is_fit) {
            match Self::create(config, &place, medium, backend) {
                Ok(scratch) => return Ok(scratch),
                Err(error) => reasons.push(format!("\n  {place:?}: {error:#}")),
            }
        }
        ensure!(
            matches!(medium, Medium::Disk),
            "found no place for a tmpfs that can hold the changes; --memory needs Linux 6.6 or \
             later, and TMPDIR outside the layers{}",
            reasons.concat()
        );
        bail!(
            "found no temporary place for the changes; set TMPDIR to a folder outside the layers \
             on ext4, xfs, btrfs or tmpfs{}",
            reasons.concat()
        )
    }

    /// One that holds no changes, in a folder that its user clears.
    pub fn within(place: &Path) -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(place)?;
        let lock = File::open(&folder)?;
        Ok(Self { path: folder.keep(), lock, medium: Medium::Disk, is_kept: false })
    }

    fn create(config: &Config, place: &Path, medium: &Medium, backend: Backend) -> Result<Self> {
        // Before creating anything, which inside a lower would be a write to it.
        let mut lowers = config.lowers.iter().filter(|lower| lower.parent().is_some());
        if let Some(lower) = lowers.find(|lower| place.starts_with(lower)) {
            bail!("it is inside the lower layer {lower:?}");
        }
        let mut builder = tempfile::Builder::new();
        let folder = builder.prefix(PREFIX).permissions(PermissionsExt::from_mode(0o700));
        let folder = folder.tempdir_in(place)?;
        let lock = File::open(&folder)?;
        lock.lock_shared()?;
        let mut scratch = Self { path: folder.keep(), lock, medium: Medium::Disk, is_kept: false };
        fs::write(scratch.path.join(DISPOSABLE), identity(&scratch.lock)?)?;
        if let Medium::Memory(options) = medium {
            sys::mount_tmpfs(&scratch.path, options)?;
            scratch.medium = medium.clone();
        }
        (scratch.probe(backend)).context("cannot hold extended attributes and whiteouts")?;
        Ok(scratch)
    }

    fn probe(&self, backend: Backend) -> io::Result<()> {
        setxattr(&self.path, "user.plyfs", b"y", XattrFlags::empty())?;
        match backend {
            Backend::Fuse(_) => Ok(()),
            Backend::Kernel(_) => {
                sys::make_node(&self.path.join("whiteout"), FileKind::CharDevice, Device::default())
            }
        }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether what it holds ends with this process, whatever is asked.
    pub fn is_in_memory(&self) -> bool {
        matches!(self.medium, Medium::Memory(_))
    }

    /// Bounds its tmpfs to `count` more inodes than it has.
    pub fn leave_inodes(&self, count: u64) -> io::Result<()> {
        let space = rustix::fs::statvfs(&self.path)?;
        let most = count.saturating_add(space.f_files - space.f_ffree + 1);
        sys::change_tmpfs(&self.path, &format!("nr_inodes={most}"))
    }

    /// Whoever mounts on one creates it.
    pub(crate) fn mountpoints(&self) -> [PathBuf; 2] {
        MOUNTPOINTS.map(|name| self.path.join(name))
    }

    /// A new, empty folder.
    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::create_dir(&path).with_context(|| format!("cannot create {path:?}"))?;
        Ok(path)
    }

    /// Keeps later runs from clearing it, should this process be killed.
    pub fn protect(&self) -> io::Result<()> {
        match rustix::fs::unlinkat(&self.lock, DISPOSABLE, rustix::fs::AtFlags::empty()) {
            Ok(()) | Err(rustix::io::Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Lets it outlive this process.
    pub fn keep(&mut self) -> io::Result<()> {
        self.is_kept = true;
        self.protect()
    }

    /// Leaves its removal to a process that nobody waits for. This one must have no threads.
    pub fn remove_later(self) {
        #[cfg(target_os = "linux")]
        if !self.is_kept && !self.is_in_memory() {
            match sys::fork() {
                Ok(Some(_)) => std::mem::forget(self),
                Ok(None) => sys::exit_after(|| Ok(sys::leave_session().and(remove(&self.path))?)),
                Err(error) => tracing::debug!("cannot start a process: {error}"),
            }
        }
    }

    /// Removes what this user's killed runs have left. What cannot be removed is logged.
    pub fn clear_abandoned() {
        let entries = places().into_iter().flat_map(fs::read_dir).flatten().flatten();
        for entry in entries.filter(|it| it.file_name().as_bytes().starts_with(PREFIX.as_bytes())) {
            if let Err(error) = clear_if_abandoned(&entry.path()) {
                tracing::debug!("leaving {:?}: {error}", entry.path());
            }
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let unmount = || match self.medium {
            Medium::Memory(_) => plyfs_fusefs::unmount(&self.path, IfBusy::Detach),
            Medium::Disk => Ok(()),
        };
        if !self.is_kept
            && let Err(error) = unmount().and_then(|()| remove(&self.path))
        {
            tracing::warn!("cannot remove {:?}: {error}", self.path);
        }
    }
}

/// In order of preference.
fn places() -> Vec<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let usual = [env::temp_dir(), "/var/tmp".into(), "/tmp".into()];
    let mut places = Vec::new();
    for place in usual.into_iter().chain(cache).chain([SHARED_MEMORY.into()]) {
        places.extend(place.canonicalize().ok().filter(|place| !places.contains(place)));
    }
    places
}

fn identity(folder: &File) -> io::Result<String> {
    folder.metadata().map(|found| format!("{}:{}", found.dev(), found.ino()))
}

fn clear_if_abandoned(path: &Path) -> io::Result<()> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if folder.metadata()?.uid() != rustix::process::geteuid().as_raw()
        // First, since a run takes its lock before it writes this.
        || fs::read_to_string(path.join(DISPOSABLE))? != identity(&folder)?
    {
        return Ok(());
    }
    folder.try_lock()?;
    // Its run may have kept it and ended since.
    path.join(DISPOSABLE).metadata()?;
    for entry in mount_table()?.iter().filter(|entry| entry.mountpoint.parent() == Some(path)) {
        plyfs_fusefs::unmount(&entry.mountpoint, IfBusy::Detach)?;
    }
    remove(path)
}

fn remove(scratch: &Path) -> io::Result<()> {
    // This fails while the view is mounted, through which nothing must be removed.
    for name in MOUNTPOINTS {
        match fs::remove_dir(scratch.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            removed => removed?,
        }
    }
    // The mark goes last, so that a later run finishes what a kill interrupts here.
    for entry in fs::read_dir(scratch)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir_all(scratch)
}
