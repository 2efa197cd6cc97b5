//! macOS, through fuser's NFS or macFUSE backend.
#![allow(unsafe_code)]

use std::io;
use std::path::Path;

use fuser::{InitFlags, KernelConfig, MountOption};
use plyfs_overlay::{Config, Device, Metadata, NodeId};
use rustix::io::Errno;
use rustix::path::Arg;

use super::{IS_NFS, IfBusy, nfs_options};

/// The flags of `open` that the handlers heed here, as Linux numbers them.
pub(crate) fn open_flags(flags: i32) -> u32 {
    (flags & libc::O_ACCMODE) as u32 | if flags & libc::O_APPEND != 0 { 0o2000 } else { 0 }
}

pub(crate) fn errno(errno: i32) -> fuser::Errno {
    fuser::Errno::from_i32(if errno == libc::ENODATA { libc::ENOATTR } else { errno })
}

pub(crate) fn may_mount() -> bool {
    rustix::process::geteuid().is_root()
}

pub(crate) fn keep_large_buffers_lazy() {}

pub(crate) fn negotiate(_: &mut KernelConfig, _: InitFlags) -> io::Result<()> {
    Ok(())
}

pub(crate) fn identity_options(_: &Config) -> Vec<MountOption> {
    if IS_NFS { nfs_options() } else { vec![MountOption::FSName("plyfs".into())] }
}

/// NFS takes the number from lookups too, which have only the node id, and it must not waver.
pub(crate) fn shown_ino(id: NodeId, _: &Metadata) -> u64 {
    id.0
}

/// The NFS backend copies a reply itself, so it must not be given a mapping.
pub(crate) fn reads_through_cache(_flags: i32) -> bool {
    false
}

/// `XATTR_CREATE` and `XATTR_REPLACE`, as Linux numbers them.
pub(crate) fn xattr_flags(flags: i32) -> u32 {
    u32::from(flags & libc::XATTR_CREATE != 0) | u32::from(flags & libc::XATTR_REPLACE != 0) << 1
}

pub(crate) fn pack_device(device: Device) -> u32 {
    device.major << 24 | device.minor & 0xFF_FFFF
}

pub(crate) fn unpack_device(packed: u32) -> Device {
    Device { major: packed >> 24, minor: packed & 0xFF_FFFF }
}

/// There is no lazy unmount, so on a detach the programs that use the mount lose it at once.
pub(crate) fn unmount(mountpoint: &Path, if_busy: IfBusy) -> rustix::io::Result<()> {
    let attempt = |flags| {
        // SAFETY: the path is a C string.
        mountpoint.into_with_c_str(|path| match unsafe { libc::unmount(path.as_ptr(), flags) } {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        })
    };
    // Gently first, which writes back what the client has cached.
    attempt(0).or_else(|errno| match if_busy {
        IfBusy::Detach => attempt(libc::MNT_FORCE),
        IfBusy::Fail => Err(errno),
    })
}
