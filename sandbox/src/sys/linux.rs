//! The calls of Linux.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::libc;
use nix::unistd::{setgid, setuid};
use rustix::fs::{FsWord, Mode, fchmod, fstatfs};
use rustix::mount::MountAttrFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::thread::UnshareFlags;

/// Ends a forked child after `work`. It never returns or unwinds to where the parent's values
/// would be dropped.
pub(crate) fn exit_after(work: impl FnOnce() -> anyhow::Result<()>) -> ! {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let is_unheard = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    if let Ok(Err(error)) = &outcome
        && !error.downcast_ref().is_some_and(is_unheard)
    {
        tracing::error!("{error:#}");
    }
    // SAFETY: the call takes no pointer.
    unsafe { libc::_exit((!matches!(outcome, Ok(Ok(())))).into()) }
}

pub(crate) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// For a child between `fork` and `exec`, which has one thread.
pub(crate) fn become_user(uid: u32, gid: u32, groups: Option<&[u32]>) -> io::Result<()> {
    const PIPEFS: FsWord = 0x5049_5045;
    // `/dev/stdout` opens a pipe anew, by its mode. No other user has a path to a nameless one.
    for stream in [stdin(), stdout(), stderr()].into_iter().filter(|_| uid != 0) {
        if fstatfs(stream).is_ok_and(|found| found.f_type == PIPEFS) {
            // One that is another's stays usable as the descriptor that it is.
            let _ = fchmod(stream, Mode::from_raw_mode(0o666));
        }
    }
    if let Some(groups) = groups {
        // SAFETY: the list has that length.
        Errno::result(unsafe { libc::setgroups(groups.len(), groups.as_ptr()) })?;
    }
    setgid(gid.into())?;
    Ok(setuid(uid.into())?)
}

/// Sets `flags` on every mount of `tree`.
pub(crate) fn restrict_mounts(tree: &OwnedFd, flags: MountAttrFlags) -> io::Result<()> {
    let attr_set = flags.bits().into();
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (tree, at) = (tree.as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
    let size = size_of_val(&attributes);
    // SAFETY: the path is a C string, and the structure's size is given.
    let status = unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), at, &attributes, size)
    };
    Ok(Errno::result(status).map(drop)?)
}

/// A new network namespace starts with it down.
pub(crate) fn raise_loopback() -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: all zeroes is a valid request, and the call reads no more than that.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as _));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    Ok(Errno::result(status).map(drop)?)
}
