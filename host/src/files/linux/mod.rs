//! Handles by Linux's own means: `O_PATH` descriptors, and `/proc` to reach what they stand for.

mod sys;

use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

pub use self::sys::NO_XATTR;
use super::{Access, At, Identities, Identity, Object, Offset, Rename};
use crate::{Device, FileKind, Metadata};

/// Whether handles keep to the calls that macOS has too.
pub const PORTABLE: bool = false;

pub(super) fn is_system_xattr(_: &OsStr) -> bool {
    false
}

#[derive(Debug)]
pub struct Handle {
    fd: OwnedFd,
    access: Access,
    /// Known to be a directory of a filesystem whose cached attributes are always right.
    is_local: bool,
    crosses_mounts: bool,
}

impl Handle {
    fn new(fd: OwnedFd, access: Access) -> Self {
        Self { fd, access, is_local: false, crosses_mounts: false }
    }

    pub fn access(&self) -> Access {
        self.access
    }

    /// Whether this directory's files stay usable without a name. NFS gives them another instead.
    pub fn keeps_removed_files(&self) -> Result<bool> {
        Ok(self.is_local || self.metadata()?.filesystem.major != 0)
    }

    /// Opens the directory that a user named.
    pub fn open_root(path: &Path) -> Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root =
            Self::readable_if_allowed(|access| fs::open(path, flags | access, Mode::empty()))?;
        Ok(Self { is_local: sys::is_local(root.as_fd()), ..root })
    }

    /// As [`open_root`](Self::open_root), but the directories below lead into what is mounted on them.
    pub fn open_root_crossing(path: &Path) -> Result<Self> {
        Ok(Self { crosses_mounts: true, ..Self::open_root(path)? })
    }

    /// Opens a regular file by its path, for reading.
    pub fn open_file(path: &Path) -> Result<Self> {
        Self::opened_with(Access::Read, |flags| fs::open(path, flags, Mode::empty()))
    }

    /// A read-only view of this directory without the mounts beneath it, which is how the kernel
    /// sees a lower layer. Needs the right to mount.
    pub fn read_only_view(&self) -> Result<Self> {
        Ok(self.beside(Self::new(sys::clone_mount_read_only(self.as_fd())?, Access::Inspect)))
    }

    /// Opens a subdirectory. Where something is mounted on it, that fails with `EXDEV`, unless the
    /// root was opened to cross mounts.
    pub fn open_dir(&self, name: &OsStr) -> Result<Self> {
        match Self::readable_if_allowed(|access| sys::open_dir(self.as_fd(), name, access)) {
            Err(Errno::XDEV) if self.crosses_mounts => {
                let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let open = |access| fs::openat(self, name, flags | access, Mode::empty());
                let root = Self::readable_if_allowed(open)?;
                Ok(Self { is_local: sys::is_local(root.as_fd()), crosses_mounts: true, ..root })
            }
            opened => opened.map(|dir| self.beside(dir)),
        }
    }

    /// For `other`, which is on the same filesystem.
    fn beside(&self, other: Self) -> Self {
        Self { is_local: self.is_local, crosses_mounts: self.crosses_mounts, ..other }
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
        let opened = Self::opened_with(access, |flags| fs::open(&path, flags, Mode::empty()));
        opened.map(|again| self.beside(again))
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
        match sys::stat_at(self.as_fd(), name, self.is_local) {
            Ok(metadata) => Ok(Some(metadata)),
            Err(Errno::NOENT | Errno::NAMETOOLONG) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// Whether something is mounted on an entry of this directory.
    pub fn is_mount_root(&self, name: &OsStr) -> Result<bool> {
        match sys::is_mount_root(self.as_fd(), name) {
            Err(Errno::NOENT | Errno::NAMETOOLONG) => Ok(false),
            other => other,
        }
    }

    /// Calls `visit` with each name in this directory, and whether it seems to be a directory's.
    pub fn list_typed(&self, offset: Offset, mut visit: impl FnMut(&OsStr, bool)) -> Result<()> {
        if offset == Offset::Own && self.access == Access::Read {
            return sys::list(self.as_fd(), &mut visit);
        }
        let own =
            sys::without_atime(|no_atime| sys::open_dir(self.as_fd(), ".".as_ref(), no_atime))?;
        sys::list(own.as_fd(), &mut visit)
    }

    /// The entries of this directory, which need not be searchable.
    pub fn identities(&self) -> Result<Identities> {
        let filesystem = self.metadata()?.filesystem;
        let identify = |entry: fs::DirEntry| {
            let kind = FileKind::from_mode(entry.file_type().as_raw_mode());
            let name = OsStr::from_bytes(entry.file_name().to_bytes()).into();
            (name, kind.map(|kind| Identity { filesystem, ino: entry.ino(), kind }))
        };
        fs::Dir::new(self.reopen(Access::Read)?.fd)?.map(|entry| entry.map(identify)).collect()
    }

    /// Whether this directory has, or would have to store, `name` in an escaped form.
    pub fn escapes(&self, _name: &OsStr) -> Result<bool> {
        Ok(false)
    }

    /// Another descriptor for the same open file.
    pub fn duplicate(&self) -> Result<Self> {
        Ok(self.beside(Self::new(rustix::io::fcntl_dupfd_cloexec(self, 0)?, self.access)))
    }

    pub(super) fn read_link(&self) -> Result<CString> {
        fs::readlinkat(self, "", [])
    }

    /// A path for the calls that refuse an `Inspect` descriptor. It must be followed.
    fn path(&self) -> PathBuf {
        sys::path_of(self.as_fd())
    }
}

/// Changes.
impl Handle {
    /// Creates an entry of this directory and opens it, a regular file for writing.
    pub fn make(
        &self,
        name: &OsStr,
        kind: FileKind,
        permissions: u32,
        rdev: Device,
        target: &OsStr,
    ) -> Result<Self> {
        let mode = Mode::from_raw_mode(permissions);
        match kind {
            FileKind::File => {
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
                return Ok(Self::new(fs::openat(self, name, flags, mode)?, Access::Write));
            }
            FileKind::Directory => {
                fs::mkdirat(self, name, mode)?;
                return self.open_dir(name);
            }
            FileKind::Symlink => fs::symlinkat(target, self, name)?,
            _ => {
                let (kind, rdev) = (
                    FileType::from_raw_mode(kind.mode_bits()),
                    fs::makedev(rdev.major, rdev.minor),
                );
                fs::mknodat(self, name, kind, mode, rdev)?
            }
        }
        self.open(name, Access::Inspect)
    }

    /// Linux clones only into a file that exists.
    pub fn clone_to(&self, _: At<'_>) -> Result<()> {
        Err(Errno::NOTSUP)
    }

    /// Gives this file one more name.
    pub fn link(&self, (dir, name): At<'_>) -> Result<()> {
        fs::linkat(CWD, self.path(), dir, name, AtFlags::SYMLINK_FOLLOW)
    }

    /// Gives an entry of this directory one more name.
    pub fn link_entry(&self, name: &OsStr, to: At<'_>) -> Result<()> {
        fs::linkat(self, name, to.0, to.1, AtFlags::empty())
    }

    pub fn rename(&self, name: &OsStr, to: At<'_>, how: Rename) -> Result<()> {
        fs::renameat_with(self, name, to.0, to.1, how.flags())
    }

    /// Leaves a whiteout device under the old name, in the same step.
    pub fn rename_leaving_whiteout(&self, name: &OsStr, to: At<'_>) -> Result<()> {
        fs::renameat_with(self, name, to.0, to.1, fs::RenameFlags::WHITEOUT)
    }

    /// Fails with `EISDIR` for a directory.
    pub fn unlink(&self, name: &OsStr) -> Result<()> {
        fs::unlinkat(self, name, AtFlags::empty())
    }

    pub fn remove_dir(&self, name: &OsStr) -> Result<()> {
        fs::unlinkat(self, name, AtFlags::REMOVEDIR)
    }

    pub fn set_permissions(&self, permissions: u32) -> Result<()> {
        let mode = Mode::from_raw_mode(permissions);
        match self.access {
            Access::Inspect => fs::chmod(self.path(), mode),
            _ => fs::fchmod(self, mode),
        }
    }

    pub fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        let (uid, gid) = (uid.map(Uid::from_raw_unchecked), gid.map(Gid::from_raw_unchecked));
        fs::chownat(self, "", uid, gid, AtFlags::EMPTY_PATH)
    }

    pub fn set_times(&self, times: &Timestamps) -> Result<()> {
        fs::utimensat(self, "", times, AtFlags::EMPTY_PATH)
    }

    /// Waits until the file is on the disk: with `data_only`, what reading it needs.
    pub fn sync(&self, data_only: bool) -> Result<()> {
        if data_only { fs::fdatasync(self) } else { fs::fsync(self) }
    }

    /// Linux has nothing between that and not waiting.
    pub fn write_out(&self) -> Result<()> {
        self.sync(false)
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Object<'_> {
    pub(super) fn list_raw(self, buffer: &mut [u8]) -> Result<usize> {
        match self {
            Self::Open(file) if file.access > Access::Inspect => fs::flistxattr(file, buffer),
            Self::Open(file) => fs::listxattr(file.path(), buffer),
            Self::At(dir, name) => sys::list_xattrs_at(dir.as_fd(), name, buffer),
        }
    }

    pub(super) fn get_raw(self, key: &OsStr, buffer: &mut [u8]) -> Result<usize> {
        match self {
            Self::Open(file) if file.access > Access::Inspect => fs::fgetxattr(file, key, buffer),
            Self::Open(file) => fs::getxattr(file.path(), key, buffer),
            Self::At(dir, name) => fs::lgetxattr(dir.path().join(name), key, buffer),
        }
    }

    pub fn set_xattr(self, key: &OsStr, value: &[u8], flags: XattrFlags) -> Result<()> {
        match self {
            Self::Open(file) if file.access > Access::Inspect => {
                fs::fsetxattr(file, key, value, flags)
            }
            Self::Open(file) => fs::setxattr(file.path(), key, value, flags),
            Self::At(dir, name) => fs::lsetxattr(dir.path().join(name), key, value, flags),
        }
    }

    pub(super) fn remove_raw(self, key: &OsStr) -> Result<()> {
        match self {
            Self::Open(file) if file.access > Access::Inspect => fs::fremovexattr(file, key),
            Self::Open(file) => fs::removexattr(file.path(), key),
            Self::At(dir, name) => fs::lremovexattr(dir.path().join(name), key),
        }
    }
}
