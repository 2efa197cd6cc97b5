//! An open file or directory. Names are resolved one at a time and symlinks are never followed, so
//! nothing reached from a handle lies outside it.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::sys;
use crate::{FileKind, Metadata};

/// What a handle allows. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Attributes only. Safe on any type of file: it opens no device and waits for no pipe.
    Inspect,
    Read,
    Write,
}

#[derive(Debug)]
pub struct Handle {
    fd: OwnedFd,
    access: Access,
}

/// Whether `name` names an entry of a directory, rather than a path or the directory itself.
pub fn is_plain_name(name: &OsStr) -> bool {
    let name = name.as_bytes();
    !matches!(name, b"" | b"." | b"..") && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

impl Handle {
    pub fn new(fd: OwnedFd, access: Access) -> Self {
        Self { fd, access }
    }

    pub fn access(&self) -> Access {
        self.access
    }

    /// Opens the directory that a user named.
    pub fn open_root(path: &Path) -> Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Self::readable_if_allowed(|access| fs::open(path, flags | access, Mode::empty()))
    }

    /// Opens a regular file by its path, for reading.
    pub fn open_file(path: &Path) -> Result<Self> {
        Self::opened_with(Access::Read, |flags| fs::open(path, flags, Mode::empty()))
    }

    /// A read-only view of this directory without the mounts beneath it, which is how the kernel
    /// sees a lower layer. Needs the right to mount.
    pub fn read_only_view(&self) -> Result<Self> {
        Ok(Self::new(sys::clone_mount_read_only(self.as_fd())?, Access::Inspect))
    }

    /// Opens a subdirectory. Fails with `EXDEV` where something is mounted on it.
    pub fn open_dir(&self, name: &OsStr) -> Result<Self> {
        Self::readable_if_allowed(|access| sys::open_dir(self.as_fd(), name, access))
    }

    fn readable_if_allowed(open: impl Fn(OFlags) -> Result<OwnedFd>) -> Result<Self> {
        match sys::without_atime(|no_atime| open(OFlags::RDONLY | no_atime)) {
            Ok(fd) => Ok(Self::new(fd, Access::Read)),
            Err(Errno::ACCESS) => Ok(Self::new(open(sys::INSPECT)?, Access::Inspect)),
            Err(errno) => Err(errno),
        }
    }

    /// Opens an entry of this directory, which must be a regular file for more than `Inspect`.
    pub fn open(&self, name: &OsStr, access: Access) -> Result<Self> {
        let open = |flags| fs::openat(self, name, flags | OFlags::NOFOLLOW, Mode::empty());
        let handle = Self::opened_with(access, open)?;
        // Someone may have swapped the file for another type since it was looked up.
        if access > Access::Inspect && handle.metadata()?.kind != FileKind::File {
            return Err(Errno::STALE);
        }
        Ok(handle)
    }

    /// Opens the same regular file or directory again, even if it has no name any more.
    pub fn reopen(&self, access: Access) -> Result<Self> {
        let path = sys::path_of(self.as_fd());
        Self::opened_with(access, |flags| fs::open(&path, flags, Mode::empty()))
    }

    fn opened_with(access: Access, open: impl Fn(OFlags) -> Result<OwnedFd>) -> Result<Self> {
        let harmless = OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
        let fd = match access {
            Access::Inspect => open(OFlags::CLOEXEC | sys::INSPECT)?,
            Access::Read => sys::without_atime(|no_atime| open(harmless | no_atime))?,
            Access::Write => {
                sys::without_atime(|no_atime| open(harmless | OFlags::RDWR | no_atime))?
            }
        };
        Ok(Self::new(fd, access))
    }

    pub fn metadata(&self) -> Result<Metadata> {
        sys::stat(self.as_fd())
    }

    /// The attributes of an entry of this directory, if there is one of that name.
    pub fn metadata_of(&self, name: &OsStr) -> Result<Option<Metadata>> {
        match sys::stat_at(self.as_fd(), name) {
            Ok(metadata) => Ok(Some(metadata)),
            Err(Errno::NOENT | Errno::NAMETOOLONG) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// Calls `visit` with each name in this directory.
    pub fn list(&self, mut visit: impl FnMut(&OsStr)) -> Result<()> {
        // A descriptor of its own, because listing moves the offset that other threads share.
        let own =
            sys::without_atime(|no_atime| sys::open_dir(self.as_fd(), ".".as_ref(), no_atime))?;
        sys::list(own, &mut |name| {
            if is_plain_name(name) {
                visit(name);
            }
        })
    }

    /// The target of a symlink, or of a regular file that stands in for one.
    pub fn link_target(&self) -> Result<OsString> {
        const LONGEST: usize = 4095;
        if self.metadata()?.kind != FileKind::File {
            return Ok(OsString::from_vec(fs::readlinkat(self, "", [])?.into_bytes()));
        }
        let mut target = vec![0; LONGEST];
        let length = self.reopen(Access::Read)?.read_at(&mut target, 0)?;
        target.truncate(length);
        Ok(OsString::from_vec(target))
    }

    /// Fills `buffer` from `offset` on. It stays short only at the end of the file.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            let position = offset.checked_add(filled as u64).ok_or(Errno::INVAL)?;
            match rustix::io::pread(self, &mut buffer[filled..], position) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(Errno::INTR) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(filled)
    }

    /// A path for the calls that refuse an `Inspect` descriptor. It must be followed.
    pub fn path(&self) -> std::path::PathBuf {
        sys::path_of(self.as_fd())
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
