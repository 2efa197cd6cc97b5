//! The Linux system calls behind handles.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{
    self, AtFlags, Mode, OFlags, RawDir, ResolveFlags, Statx, StatxAttributes, StatxFlags,
};
use rustix::io::{Errno, Result};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::path::Arg;

use crate::files::is_plain_name;
use crate::{Device, FileKind, Metadata, Timestamp};

pub(super) const INSPECT: OFlags = OFlags::PATH;
pub const NO_XATTR: Errno = Errno::NODATA;

pub(super) fn path_of(fd: BorrowedFd<'_>) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// Opens so that reading changes no access time, which only the file's owner may ask for.
pub(super) fn without_atime(open: impl Fn(OFlags) -> Result<OwnedFd>) -> Result<OwnedFd> {
    match open(OFlags::NOATIME) {
        Err(Errno::PERM) => open(OFlags::empty()),
        other => other,
    }
}

pub(super) fn open_dir(dir: BorrowedFd<'_>, name: &OsStr, flags: OFlags) -> Result<OwnedFd> {
    let flags = flags | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    match fs::openat2(dir, name, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
        Err(Errno::NOSYS) => fs::openat(dir, name, flags, Mode::empty()),
        other => other,
    }
}

pub(super) fn clone_mount_read_only(dir: BorrowedFd<'_>) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let mount = open_tree(dir, "", flags)?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NODEV,
        attr_clr: 0,
        // A mount made later beneath the layer must not show up in the clone.
        propagation: libc::MS_PRIVATE as _,
        userns_fd: 0,
    };
    // SAFETY: the path is a C string, and the size is that of the structure passed.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of::<libc::mount_attr>(),
        )
    };
    checked(status).map(|_| mount)
}

pub(super) fn stat(fd: BorrowedFd<'_>) -> Result<Metadata> {
    convert(&fs::statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)?)
}

/// Whether this is one of the local filesystems that no block device's number gives away.
pub(super) fn is_local(fd: BorrowedFd<'_>) -> bool {
    const ZFS: u32 = 0x2fc1_2fc1;
    let local = [libc::TMPFS_MAGIC as u32, libc::BTRFS_SUPER_MAGIC as u32, ZFS];
    fs::fstatfs(fd).is_ok_and(|filesystem| local.contains(&(filesystem.f_type as u32)))
}

pub(super) fn stat_at(dir: BorrowedFd<'_>, name: &OsStr, is_local: bool) -> Result<Metadata> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    // The name may be our own mountpoint, and a server that asks itself waits for ever.
    let cached = fs::statx(dir, name, flags | AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS)?;
    let is_local = is_local || cached.stx_dev_major != 0;
    if is_local || cached.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return convert(&cached);
    }
    // Network and FUSE filesystems may have answered from a stale cache.
    convert(&fs::statx(dir, name, flags, StatxFlags::BASIC_STATS)?)
}

pub(super) fn is_mount_root(dir: BorrowedFd<'_>, name: &OsStr) -> Result<bool> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let stat = fs::statx(dir, name, flags, StatxFlags::empty())?;
    Ok(stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn convert(stat: &Statx) -> Result<Metadata> {
    let time =
        |time: fs::StatxTimestamp| Timestamp { seconds: time.tv_sec, nanoseconds: time.tv_nsec };
    let device = |major, minor| Device { major, minor };
    Ok(Metadata {
        filesystem: device(stat.stx_dev_major, stat.stx_dev_minor),
        ino: stat.stx_ino,
        kind: FileKind::from_mode(stat.stx_mode.into()).ok_or(Errno::IO)?,
        permissions: u32::from(stat.stx_mode) & 0o7777,
        nlink: stat.stx_nlink,
        uid: stat.stx_uid,
        gid: stat.stx_gid,
        rdev: device(stat.stx_rdev_major, stat.stx_rdev_minor),
        size: stat.stx_size,
        blocks: stat.stx_blocks,
        block_size: stat.stx_blksize,
        atime: time(stat.stx_atime),
        mtime: time(stat.stx_mtime),
        ctime: time(stat.stx_ctime),
    })
}

pub(super) fn list(dir: BorrowedFd<'_>, visit: &mut dyn FnMut(&OsStr, bool)) -> Result<()> {
    // No position follows this one, which ext4 gives its last entry. That spares a call.
    const END: u64 = i64::MAX as u64;
    let mut buffer = [MaybeUninit::uninit(); 32 * 1024];
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let (name, is_last) = (entry.file_name().to_bytes(), entry.next_entry_cookie() == END);
        if is_plain_name(OsStr::from_bytes(name)) {
            visit(OsStr::from_bytes(name), entry.file_type() == fs::FileType::Directory);
        }
        if is_last && entries.is_buffer_empty() {
            break;
        }
    }
    Ok(())
}

/// Every lookup asks this, and `listxattrat` (Linux 6.13) spares it a walk through `/proc`.
pub(super) fn list_xattrs_at(
    dir: BorrowedFd<'_>,
    name: &OsStr,
    buffer: &mut [u8],
) -> Result<usize> {
    const SYS_LISTXATTRAT: libc::c_long = libc::SYS_mount_setattr + 23;
    static MISSING: AtomicBool = AtomicBool::new(false);

    if !MISSING.load(Relaxed) {
        let listed = name.into_with_c_str(|name| {
            // SAFETY: the name is a C string, and the length is that of the buffer.
            checked(unsafe {
                libc::syscall(
                    SYS_LISTXATTRAT,
                    dir.as_raw_fd(),
                    name.as_ptr(),
                    libc::AT_SYMLINK_NOFOLLOW,
                    buffer.as_mut_ptr(),
                    buffer.len(),
                )
            })
        });
        match listed {
            // Container runtimes answer EPERM to calls that they do not know.
            Err(Errno::NOSYS | Errno::PERM) => MISSING.store(true, Relaxed),
            other => return other,
        }
    }
    fs::llistxattr(path_of(dir).join(name), buffer)
}

fn checked(status: libc::c_long) -> Result<usize> {
    let errno = || Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(status).map_err(|_| errno())
}
