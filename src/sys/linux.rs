//! The calls of Linux.

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Result, anyhow};
use nix::libc;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// A bound besides the hard limit.
pub(crate) const MOST_DESCRIPTORS: Option<u64> = None;
/// The command that shows who uses a mount.
pub(crate) const WHO_USES: &str = "fuser -vm";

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

pub(crate) fn flush_mount(mountpoint: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(mountpoint)?)?)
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

/// Lets the programs that this process starts override file modes, if it may itself.
pub(crate) fn hand_on_mode_override() -> io::Result<()> {
    use rustix::thread::{
        CapabilitySet, capabilities, configure_capability_in_ambient_set, set_capabilities,
    };
    let (mut sets, wanted) = (capabilities(None)?, CapabilitySet::DAC_OVERRIDE);
    if sets.permitted.contains(wanted) && !rustix::process::geteuid().is_root() {
        sets.inheritable.insert(wanted);
        set_capabilities(None, sets)?;
        configure_capability_in_ambient_set(wanted, true)?;
    }
    Ok(())
}
