//! Exclusive locks that also hold on NFS, which grants one only on a file that is open for writing.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::disk::TEMPORARY_PREFIX;
use crate::error::Context;

/// Keeps other plyfs processes out of a folder. A folder cannot be opened for writing, so the lock
/// is on a file in it, which is there only meanwhile.
pub(crate) struct FolderLock {
    path: PathBuf,
    _file: File,
}

impl FolderLock {
    pub(crate) fn wait_for(folder: &Path) -> io::Result<Self> {
        Self::wait_for_part(folder, "", || ())
    }

    /// Keeps out only those who want the same `part`. If it has to wait, it calls `announce`.
    pub(crate) fn wait_for_part(
        folder: &Path,
        part: &str,
        announce: impl FnOnce(),
    ) -> io::Result<Self> {
        let path = folder.join(format!("{TEMPORARY_PREFIX}lock{part}"));
        let mut announce = Some(announce);
        let mut options = File::options();
        options.create(true).custom_flags(OFlags::NOFOLLOW.bits() as i32);
        loop {
            let file = open_to_lock(&path, &mut options).at(&path)?;
            if !try_lock(&file).at(&path)? {
                announce.take().into_iter().for_each(|announce| announce());
                file.lock().at(&path)?;
            }
            // The last holder has removed the file that we waited for.
            let named = path.symlink_metadata().if_there().at(&path)?.map(|named| named.ino());
            match file.metadata() {
                Ok(held) if Some(held.ino()) == named => return Ok(Self { path, _file: file }),
                Err(error) if error.kind() != ErrorKind::StaleNetworkFileHandle => {
                    return Err(error).at(&path);
                }
                _ => {}
            }
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(&self.path) {
            tracing::warn!("cannot remove {:?}: {error}", self.path);
        }
    }
}

/// A file that is not ours to write is opened for reading, which does for a local filesystem.
pub(crate) fn open_to_lock(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    match options.read(true).write(true).open(path) {
        Err(denied) if denied.kind() == ErrorKind::PermissionDenied => {
            options.clone().write(false).create(false).open(path).if_there()?.ok_or(denied)
        }
        opened => opened,
    }
}

/// Locks `file` exclusively, unless someone else has a lock on it.
pub(crate) fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
