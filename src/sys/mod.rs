//! The calls that Rust cannot check, and those that differ between platforms.
#![expect(unsafe_code)]

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod platform;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::libc;
use nix::sys::signal::{SigHandler, Signal, signal};

pub(crate) use platform::*;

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
