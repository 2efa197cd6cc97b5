//! The process calls that Rust cannot check.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::libc;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::ForkResult;
use rustix::thread::UnshareFlags;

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

/// Gives `which` its default action, which the caller may have set to "ignore".
pub(crate) fn restore_default(which: Signal) {
    // SAFETY: no handler is installed. The call fails only for signals that cannot be changed.
    let _ = unsafe { signal(which, SigHandler::SigDfl) };
}

/// Whether the caller has set `which` to "ignore", as nohup(1) does.
pub(crate) fn is_ignored(which: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and without a new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(which as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Runs `prepare` in the child before it executes. It may only make system calls.
pub(crate) fn before_exec(
    command: &mut Command,
    prepare: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: `prepare` neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}
