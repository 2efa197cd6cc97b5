//! The calls behind portable handles that differ between macOS and Linux.
#![allow(unsafe_code, clippy::unnecessary_cast, reason = "the types of `stat` differ")]

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

use crate::{Device, FileKind, Metadata, Timestamp};

#[cfg(target_os = "macos")]
mod os {
    use super::*;

    pub const NO_XATTR: Errno = Errno::NOATTR;
    pub(crate) const CHMOD_NOFOLLOW: AtFlags = AtFlags::SYMLINK_NOFOLLOW;
    pub(super) const NO_ATIME: OFlags = OFlags::empty();
    pub(crate) const SYSTEM_XATTRS: &[&str] = &["com.apple.provenance", "com.apple.macl"];

    pub(crate) fn clone_file(
        from: BorrowedFd<'_>,
        dir: BorrowedFd<'_>,
        name: &OsStr,
    ) -> Result<()> {
        // A clone gets the file's flags, by which it might be neither written nor deleted.
        if fs::fstat(from)?.st_flags != 0 {
            return Err(Errno::NOTSUP);
        }
        fs::fclonefileat(from, dir, name, fs::CloneFlags::NOOWNERCOPY)
    }

    /// A plain `fsync` leaves the data in the drive's cache. Some filesystems have nothing better.
    pub(crate) fn sync(fd: BorrowedFd<'_>) -> Result<()> {
        match fs::fcntl_fullfsync(fd) {
            Err(Errno::NOTSUP | Errno::NOTTY | Errno::INVAL) => fs::fsync(fd),
            other => other,
        }
    }

    pub(crate) fn order(fd: BorrowedFd<'_>) -> Result<()> {
        // SAFETY: the command takes no argument.
        match checked(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_BARRIERFSYNC) }) {
            Err(Errno::NOTSUP | Errno::NOTTY | Errno::INVAL) => sync(fd),
            other => other,
        }
    }

    pub(crate) use fs::fsync as write_out;
}

#[cfg(not(target_os = "macos"))]
mod os {
    use super::*;

    pub const NO_XATTR: Errno = Errno::NODATA;
    pub(crate) const CHMOD_NOFOLLOW: AtFlags = AtFlags::empty();
    pub(super) const NO_ATIME: OFlags = OFlags::NOATIME;
    pub(crate) const SYSTEM_XATTRS: &[&str] = &["user.com.apple.provenance"];

    pub(crate) fn clone_file(_: BorrowedFd<'_>, _: BorrowedFd<'_>, _: &OsStr) -> Result<()> {
        Err(Errno::NOTSUP)
    }

    pub(crate) fn sync(fd: BorrowedFd<'_>) -> Result<()> {
        fs::fsync(fd)
    }

    // Another call than `sync` makes, so that a test can tell them apart.
    pub(crate) use fs::{fdatasync as order, fdatasync as write_out};
}

pub use os::NO_XATTR;
pub(crate) use os::{CHMOD_NOFOLLOW, SYSTEM_XATTRS, clone_file, order, sync, write_out};

pub(super) const ONLY_UTF8_NAMES: bool = cfg!(target_os = "macos");

pub(super) fn open(dir: BorrowedFd<'_>, name: &OsStr, flags: OFlags) -> Result<OwnedFd> {
    match fs::openat(dir, name, flags | os::NO_ATIME, Mode::empty()) {
        Err(Errno::PERM) => fs::openat(dir, name, flags, Mode::empty()),
        other => other,
    }
}

pub(super) fn stat(fd: BorrowedFd<'_>) -> Result<Metadata> {
    convert(&fs::fstat(fd)?)
}

pub(super) fn stat_at(dir: BorrowedFd<'_>, name: &OsStr) -> Result<Option<Metadata>> {
    match fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT | Errno::NAMETOOLONG | Errno::ILSEQ) => Ok(None),
        found => convert(&found?).map(Some),
    }
}

pub(super) fn list(dir: BorrowedFd<'_>, visit: &mut dyn FnMut(&OsStr)) -> Result<()> {
    // A descriptor of its own, because listing moves the offset that other threads share.
    for entry in Dir::new(open(dir, ".".as_ref(), super::DIRECTORY)?)? {
        visit(OsStr::from_bytes(entry?.file_name().to_bytes()));
    }
    Ok(())
}

pub(super) fn make_special(
    dir: BorrowedFd<'_>,
    name: &OsStr,
    kind: FileKind,
    permissions: u32,
    rdev: Device,
) -> Result<()> {
    name.into_with_c_str(|name| {
        let (dir, name, rdev) =
            (dir.as_raw_fd(), name.as_ptr(), fs::makedev(rdev.major, rdev.minor));
        // SAFETY: the name is a C string.
        let status = unsafe {
            match kind {
                FileKind::Fifo => libc::mkfifoat(dir, name, permissions as _),
                _ => libc::mknodat(dir, name, (kind.mode_bits() | permissions) as _, rdev),
            }
        };
        checked(status)
    })
}

fn checked(status: i32) -> Result<()> {
    let errno = || Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
    if status == 0 { Ok(()) } else { Err(errno()) }
}

fn convert(stat: &Stat) -> Result<Metadata> {
    let device = |number| Device { major: fs::major(number), minor: fs::minor(number) };
    let time = |seconds, nanoseconds| Timestamp { seconds, nanoseconds };
    Ok(Metadata {
        filesystem: device(stat.st_dev),
        ino: stat.st_ino as u64,
        kind: FileKind::from_mode(stat.st_mode as u32).ok_or(Errno::IO)?,
        permissions: stat.st_mode as u32 & 0o7777,
        nlink: stat.st_nlink as u32,
        uid: stat.st_uid,
        gid: stat.st_gid,
        rdev: device(stat.st_rdev),
        size: stat.st_size as u64,
        blocks: stat.st_blocks as u64,
        block_size: stat.st_blksize as u32,
        atime: time(stat.st_atime as i64, stat.st_atime_nsec as u32),
        mtime: time(stat.st_mtime as i64, stat.st_mtime_nsec as u32),
        ctime: time(stat.st_ctime as i64, stat.st_ctime_nsec as u32),
    })
}
