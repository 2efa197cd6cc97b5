//! Keeps two mounts off one upper. The kernel only logs a warning about that.

use std::fs::{File, Metadata, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use plyfs_host::{MountEntry, mount_table};
use plyfs_overlay::Config;
use rustix::io::Errno;

use crate::Error;
use crate::table::upper_and_work;

/// How long a server that has just been unmounted gets to let go.
const PATIENCE: Duration = Duration::from_secs(2);

/// The locks that every plyfs mount takes on its upper and work folder.
///
/// The mount outlives them. Keeping them guards it from other mount namespaces too, where
/// [`refuse_if_mounted`] cannot see it.
#[derive(Debug)]
pub struct Claim {
    _locks: Vec<File>,
}

impl Claim {
    pub(crate) fn take(config: &Config) -> Result<Self, Error> {
        let (Some(upper), Some(work)) = (&config.upper, &config.work) else {
            return Ok(Self { _locks: Vec::new() });
        };
        let locks = vec![lock(upper)?, lock(work)?];
        refuse_if_mounted(config)?;
        let namespace = if config.user_xattr { "user" } else { "trusted" };
        let opaque = format!("{namespace}.overlay.opaque");
        if rustix::fs::fgetxattr(&locks[0], opaque, &mut [0; 1]) == Err(Errno::NOTSUP) {
            return Err(Error::NoXattrs(upper.clone()));
        }
        if let Some(marker) = config.volatile_marker() {
            match marker.try_exists() {
                Ok(true) => return Err(Error::Volatile(marker)),
                // The kernel leaves its folder with no permissions, and looks for the marker itself.
                Err(cause) if cause.kind() != ErrorKind::PermissionDenied => {
                    return Err(Error::io("look at", &marker)(cause));
                }
                _ => {}
            }
        }
        Ok(Self { _locks: locks })
    }
}

fn lock(path: &Path) -> Result<File, Error> {
    let folder = File::open(path).map_err(Error::io("open", path))?;
    let start = Instant::now();
    loop {
        match folder.try_lock() {
            Ok(()) => return Ok(folder),
            Err(TryLockError::Error(cause)) => return Err(Error::io("lock", path)(cause)),
            Err(TryLockError::WouldBlock) if start.elapsed() > PATIENCE => {
                return Err(Error::InUse { path: path.into(), user: "another plyfs mount".into() });
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

/// Fails if a kernel overlay in this mount namespace writes to the upper or work folder of `config`.
pub fn refuse_if_mounted(config: &Config) -> Result<(), Error> {
    if config.upper.is_none() {
        return Ok(());
    }
    let table = mount_table().map_err(Error::io("list mounts in", Path::new("/proc")))?;
    for path in config.upper.iter().chain(&config.work) {
        let ours = match path.metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            found => found.map_err(Error::io("open", path))?,
        };
        let mut overlays = table.iter().filter(|entry| entry.is_kernel_overlay());
        if let Some(entry) = overlays.find(|entry| writes_to(entry, path, &ours)) {
            return Err(Error::InUse {
                path: path.clone(),
                user: format!("the kernel overlay on {:?}", entry.mountpoint),
            });
        }
    }
    Ok(())
}

fn writes_to(entry: &MountEntry, path: &Path, ours: &Metadata) -> bool {
    let same_file = |theirs: Metadata| (theirs.dev(), theirs.ino()) == (ours.dev(), ours.ino());
    let times = |of: &Metadata| (of.ctime(), of.ctime_nsec(), of.created().ok());
    let (upper, work) = upper_and_work(entry);
    // A relative path is shown as it was typed, from a folder that is not recorded. The merged
    // root has the times of the upper's root, though.
    let by_times = |upper: &Path| {
        upper.file_name().is_none_or(|name| path.ends_with(name))
            && (entry.mountpoint.metadata()).is_ok_and(|root| times(&root) == times(ours))
    };
    let by_path = |theirs: &Path| theirs.is_absolute() && theirs.metadata().is_ok_and(same_file);
    upper.iter().chain(&work).any(|theirs| by_path(theirs))
        || upper.is_some_and(|upper| upper.is_relative() && by_times(&upper))
}
