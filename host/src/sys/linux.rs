//! The calls of Linux.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::ForkResult;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, mount, mount_remount};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{
    DumpableBehavior, Pid, Signal, set_dumpable_behavior, set_parent_process_death_signal,
};
use rustix::thread::{
    CapabilitySet, capabilities, configure_capability_in_ambient_set, set_capabilities,
};

use crate::{Device, FileKind};

/// Closes what the caller passed beyond stderr, so that a daemon keeps no pipe or lock of theirs.
///
/// The process must not have opened anything yet. Does nothing before Linux 5.9.
pub fn close_inherited_descriptors() {
    // SAFETY: no Rust value owns these descriptors.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Takes a descriptor that the caller passed. The process must not have opened anything yet.
pub fn take_inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call fails unless the descriptor is open, and then no Rust value owns it.
    unsafe {
        match libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) {
            0 => Ok(OwnedFd::from_raw_fd(fd)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Waits until all that was written to the filesystem of `path` has left the kernel.
pub fn sync_filesystem(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(path)?)?)
}

/// A path to `folder` that is short enough for a socket's address, for as long as `open` is.
pub fn short_path(_folder: &Path, open: &File) -> PathBuf {
    format!("/proc/self/fd/{}", open.as_raw_fd()).into()
}

/// The user at the other end.
pub fn peer_uid(stream: &UnixStream) -> io::Result<u32> {
    Ok(getsockopt(stream, PeerCredentials)?.uid())
}

/// Listens on a name in the abstract namespace.
pub fn bind_abstract(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// Fails at once, and does not wait, where a stopped server's backlog is full.
pub fn connect_abstract(name: &str) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    rustix::net::connect(&socket, &address)?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    Ok(stream)
}

/// Lets the programs that this process starts override file modes, if it may itself.
pub fn hand_on_mode_override() -> io::Result<()> {
    let (mut sets, wanted) = (capabilities(None)?, CapabilitySet::DAC_OVERRIDE);
    if sets.permitted.contains(wanted) && !rustix::process::geteuid().is_root() {
        sets.inheritable.insert(wanted);
        set_capabilities(None, sets)?;
        configure_capability_in_ambient_set(wanted, true)?;
    }
    Ok(())
}

/// Returns the child's process id to the parent, and `None` to the child.
///
/// The process must not have started a thread yet.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread, the child inherits no lock that another thread holds.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Pid::from_raw(child.as_raw()),
        ForkResult::Child => None,
    })
}

/// It also keeps other processes of the user out of this one's memory and descriptors.
pub fn forbid_core_dump() -> rustix::io::Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable)
}

/// Has the kernel kill this process when its parent ends.
pub fn die_with_parent() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Mounts a tmpfs on `folder`.
pub fn mount_tmpfs(folder: &Path, options: &CStr) -> io::Result<()> {
    Ok(mount("plyfs", folder, "tmpfs", MountFlags::empty(), options)?)
}

/// Changes the options of the tmpfs on `folder`.
pub fn change_tmpfs(folder: &Path, options: &str) -> io::Result<()> {
    Ok(mount_remount(folder, MountFlags::empty(), options)?)
}

/// Makes a device, a pipe or a socket.
pub fn make_node(path: &Path, kind: FileKind, rdev: Device) -> io::Result<()> {
    let kind = FileType::from_raw_mode(kind.mode_bits());
    Ok(mknodat(CWD, path, kind, Mode::RUSR, makedev(rdev.major, rdev.minor))?)
}

/// Whether this process has the capability to mount.
pub fn may_mount() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}
