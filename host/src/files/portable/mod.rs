//! Handles by the calls that macOS has too.
//!
//! Without `O_PATH` and `/proc`, a file that is not open for its data is reached by one of its names,
//! which `places` keeps up to date. `names` keeps apart what the filesystem would take for one name.

mod change;
mod names;
mod places;
mod sys;
mod xattr;

use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};

use self::places::{Directory, Known};
pub use self::sys::NO_XATTR;
pub(super) use self::xattr::is_system_xattr;
use super::escaped::unescape;
use super::{Access, Offset, is_plain_name};
use crate::{FileKind, Metadata};

/// Whether handles keep to the calls that macOS has too.
pub const PORTABLE: bool = true;

const HARMLESS: OFlags = OFlags::CLOEXEC.union(OFlags::NOCTTY).union(OFlags::NONBLOCK);
const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

#[derive(Debug)]
pub struct Handle {
    /// `None` for `Inspect`.
    fd: Option<Arc<OwnedFd>>,
    access: Access,
    known: Arc<Known>,
    crosses_mounts: bool,
}

impl Handle {
    fn opened(fd: OwnedFd, access: Access) -> Result<Self> {
        let known = Known::of(&sys::stat(fd.as_fd())?);
        Ok(Self { fd: Some(fd.into()), access, known, crosses_mounts: false })
    }

    pub fn access(&self) -> Access {
        self.access
    }

    /// Opens the directory that a user named.
    pub fn open_root(path: &Path) -> Result<Self> {
        Self::opened(sys::open(fs::CWD, path.as_os_str(), DIRECTORY)?, Access::Read)
    }

    /// As [`open_root`](Self::open_root), but the directories below lead into what is mounted on them.
    pub fn open_root_crossing(path: &Path) -> Result<Self> {
        Ok(Self { crosses_mounts: true, ..Self::open_root(path)? })
    }

    /// Opens a regular file by its path, for reading.
    pub fn open_file(path: &Path) -> Result<Self> {
        Self::opened(fs::open(path, HARMLESS, Mode::empty())?, Access::Read)
    }

    /// There is no way to look beneath a mount.
    pub fn read_only_view(&self) -> Result<Self> {
        Err(Errno::NOTSUP)
    }

    /// Opens a subdirectory. Where something is mounted on it, that fails with `EXDEV`, unless the
    /// root was opened to cross mounts.
    pub fn open_dir(&self, name: &OsStr) -> Result<Self> {
        let found = self.open(name, Access::Inspect)?;
        if found.known.kind != FileKind::Directory {
            return Err(Errno::NOTDIR);
        }
        if found.known.identity.0 != self.known.identity.0 && !self.crosses_mounts {
            return Err(Errno::XDEV);
        }
        match found.reopen(Access::Read) {
            Err(Errno::ACCESS) => Ok(found),
            other => other,
        }
    }

    /// Opens an entry of this directory, which must be a regular file for more than `Inspect`.
    pub fn open(&self, name: &OsStr, access: Access) -> Result<Self> {
        let (dir, still) = (self.directory()?, places::hold_still());
        let (stored, metadata) = dir.find(name)?.ok_or(Errno::NOENT)?;
        let known = Known::at(&metadata, &dir, &stored);
        let found = Self { fd: None, access: Access::Inspect, known, ..*self };
        drop(still);
        match access {
            Access::Inspect => Ok(found),
            _ if metadata.kind != FileKind::File => Err(Errno::STALE),
            _ => found.reopen(access),
        }
    }

    /// Opens the same regular file or directory again. It needs a name, unless it is open as far.
    pub fn reopen(&self, access: Access) -> Result<Self> {
        if access <= self.access {
            return self.duplicate();
        }
        let flags = match (self.known.kind, access) {
            (FileKind::Directory, Access::Read) => DIRECTORY,
            (FileKind::File, Access::Read) => HARMLESS,
            (FileKind::File, _) => HARMLESS | OFlags::RDWR,
            _ => return Err(Errno::STALE),
        };
        let fd = self.known.by_name(|dir, name| sys::open(dir, name, flags | OFlags::NOFOLLOW))?;
        let again = Self { crosses_mounts: self.crosses_mounts, ..Self::opened(fd, access)? };
        // Someone may have swapped the file since its name was checked.
        Arc::ptr_eq(&again.known, &self.known).then_some(again).ok_or(Errno::STALE)
    }

    /// Another handle for the same open file.
    pub fn duplicate(&self) -> Result<Self> {
        Ok(Self { fd: self.fd.clone(), known: self.known.clone(), ..*self })
    }

    pub fn metadata(&self) -> Result<Metadata> {
        match &self.fd {
            Some(fd) => sys::stat(fd.as_fd()),
            None => self.known.by_name(|dir, name| sys::stat_at(dir, name)?.ok_or(Errno::NOENT)),
        }
    }

    /// The attributes of an entry of this directory, if there is one of that name.
    pub fn metadata_of(&self, name: &OsStr) -> Result<Option<Metadata>> {
        Ok(self.directory()?.find(name)?.map(|(_, metadata)| metadata))
    }

    /// Whether another filesystem is mounted on an entry of this directory.
    pub fn is_mount_root(&self, name: &OsStr) -> Result<bool> {
        let ours = self.metadata()?.filesystem;
        Ok(self.metadata_of(name)?.is_some_and(|it| it.is_dir() && it.filesystem != ours))
    }

    /// Calls `visit` with each name in this directory.
    pub fn list_typed(&self, _: Offset, mut visit: impl FnMut(&OsStr, bool)) -> Result<()> {
        sys::list(self.directory()?.fd.as_fd(), &mut |stored| {
            if is_plain_name(stored) {
                visit(unescape(stored).as_deref().unwrap_or(stored), false);
            }
        })
    }

    /// A portable handle knows its file by name.
    pub fn keeps_removed_files(&self) -> Result<bool> {
        Ok(false)
    }

    /// Without `/proc`, a directory that may not be searched cannot be opened again to list it.
    pub fn identities(&self) -> Result<super::Identities> {
        Err(Errno::ACCESS)
    }

    pub(super) fn read_link(&self) -> Result<CString> {
        self.known.by_name(|dir, name| fs::readlinkat(dir, name, []))
    }

    /// A directory that could not be opened before is tried again, since its mode may be lifted.
    fn directory(&self) -> Result<Directory> {
        if self.known.kind != FileKind::Directory {
            return Err(Errno::NOTDIR);
        }
        let fd = self.reopen(Access::Read)?.fd.ok_or(Errno::BADF)?;
        Ok(Directory { fd, known: self.known.clone() })
    }
}

impl AsFd for Handle {
    /// For `Inspect`, a descriptor on which every call fails.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_deref().map_or(fs::ABS, AsFd::as_fd)
    }
}
