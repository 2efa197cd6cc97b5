//! The calls of Linux.

use std::fs::{self, File};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Result, anyhow};
use nix::libc;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::ForkResult;
use rustix::mount::UnmountFlags;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::UnshareFlags;

/// A bound besides the hard limit.
pub(crate) const MOST_DESCRIPTORS: Option<u64> = None;
/// Where files get their times from.
pub(crate) const FILE_CLOCK: rustix::time::ClockId = rustix::time::ClockId::RealtimeCoarse;
/// The command that shows who uses a mount.
pub(crate) const WHO_USES: &str = "fuser -vm";

/// Returns the child's process id to the parent, and `None` to the child.
///
/// The process must not have started a thread yet.
pub(crate) fn fork() -> io::Result<Option<u32>> {
    // SAFETY: with one thread, the child inherits no lock that another thread holds.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child.as_raw().unsigned_abs()),
        ForkResult::Child => None,
    })
}

/// Closes what the caller passed beyond stderr, so that a daemon keeps no pipe or lock of theirs.
///
/// The process must not have opened anything yet. Does nothing before Linux 5.9.
pub(crate) fn close_inherited_descriptors() {
    // SAFETY: no Rust value owns these descriptors.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Takes a descriptor that the caller passed. The process must not have opened anything yet.
pub(crate) fn take_inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call fails unless the descriptor is open, and then no Rust value owns it.
    unsafe {
        match libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) {
            0 => Ok(OwnedFd::from_raw_fd(fd)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Enters a new mount namespace, and with `user` a new user namespace that owns it.
pub(crate) fn unshare_mounts(user: bool) -> io::Result<()> {
    let mut flags = UnshareFlags::NEWNS;
    flags.set(UnshareFlags::NEWUSER, user);
    // SAFETY: only unsharing the descriptor table is unsafe, and these flags do not.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Maps the ids that this process had outside its new user namespace, unless a table is filled.
pub(crate) fn map_own_ids(uid: u32, gid: u32, to_root: bool) -> io::Result<()> {
    if fs::read("/proc/self/gid_map")?.is_empty() {
        fs::write("/proc/self/setgroups", "deny")?;
    }
    for (table, id) in [("/proc/self/uid_map", uid), ("/proc/self/gid_map", gid)] {
        if fs::read(table)?.is_empty() {
            fs::write(table, format!("{} {id} 1", if to_root { 0 } else { id }))?;
        }
    }
    Ok(())
}

pub(crate) fn unmount(mountpoint: &Path, detach: bool) -> rustix::io::Result<()> {
    let mut flags = UnmountFlags::NOFOLLOW;
    flags.set(UnmountFlags::DETACH, detach);
    rustix::mount::unmount(mountpoint, flags)
}

pub(crate) fn flush_mount(mountpoint: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(mountpoint)?)?)
}

pub(crate) fn forbid_core_dump() -> rustix::io::Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable)
}

pub(crate) fn peer_uid(stream: &UnixStream) -> io::Result<u32> {
    Ok(getsockopt(stream, PeerCredentials)?.uid())
}

pub(crate) fn bind_abstract(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// Fails at once, and does not wait, where a stopped server's backlog is full.
pub(crate) fn connect_abstract(name: &str) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    rustix::net::connect(&socket, &address)?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    Ok(stream)
}

/// Even `fusermount3` opens the device with its caller's rights.
pub(crate) fn probe_fuse() -> Result<()> {
    let Err(error) = File::options().read(true).write(true).open("/dev/fuse") else {
        return Ok(());
    };
    let remedy = match rustix::io::Errno::from_io_error(&error) {
        Some(rustix::io::Errno::ACCESS) => "root can allow it with `chmod 666 /dev/fuse`",
        _ => "root can add it with `modprobe fuse`, or to a container with `--device /dev/fuse`",
    };
    Err(anyhow!("cannot open /dev/fuse: {error}; {remedy}"))
}

pub(crate) fn mount_tmpfs(folder: &Path, options: &std::ffi::CStr) -> io::Result<()> {
    Ok(rustix::mount::mount("plyfs", folder, "tmpfs", rustix::mount::MountFlags::empty(), options)?)
}

pub(crate) fn make_whiteout(path: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, FileType, Mode, mknodat};
    Ok(mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?)
}
