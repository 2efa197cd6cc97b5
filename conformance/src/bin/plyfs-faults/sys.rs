//! The system calls that no safe wrapper offers.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

fn checked(status: impl Into<i64>) -> io::Result<i64> {
    Some(status.into()).filter(|&status| status >= 0).ok_or_else(io::Error::last_os_error)
}

/// From now on the calling thread, and all that it starts, wait at each of `calls` for an answer
/// from the descriptor returned.
pub(crate) fn intercept(calls: impl Iterator<Item = libc::c_long>) -> io::Result<OwnedFd> {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for call in calls {
        filter.push(step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32));
        filter.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF));
    }
    filter.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program points at as many instructions as it says, and the result is a new
    // descriptor that nothing else owns.
    unsafe {
        let fd = checked(libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program))?;
        Ok(OwnedFd::from_raw_fd(fd as _))
    }
}

pub(crate) fn next_call(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    // SAFETY: the structure is plain numbers, and the one that this request fills.
    unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        checked(libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call))?;
        Ok(call)
    }
}

/// Lets a call go ahead, or fails it with `errno`.
pub(crate) fn answer(listener: &OwnedFd, id: u64, errno: Option<i32>) -> io::Result<()> {
    let flags = if errno.is_none() { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
    let reply = libc::seccomp_notif_resp { id, val: 0, error: -errno.unwrap_or(0), flags };
    let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
    // SAFETY: the structure is the one that this request reads.
    checked(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw const reply) }).map(drop)
}

/// Stops the ext4 filesystem of `file` and discards all that it has not yet committed.
pub(crate) fn shut_down(file: impl AsFd) -> io::Result<()> {
    const NO_LOG_FLUSH: u32 = 2;
    let (request, how) = (rustix::ioctl::opcode::read::<u32>(b'X', 125), NO_LOG_FLUSH);
    // SAFETY: the request reads one `u32`.
    checked(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request as _, &raw const how) })
        .map(drop)
}

pub(crate) fn unshare_mounts() -> io::Result<()> {
    // SAFETY: descriptors stay shared, which is all that Rust relies on.
    checked(unsafe { libc::unshare(libc::CLONE_NEWNS) }).map(drop)
}
