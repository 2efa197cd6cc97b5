//! The calls that Rust cannot check, and those that differ between platforms.
#![expect(unsafe_code)]

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
pub(crate) mod platform;
#[cfg(target_os = "linux")]
pub(crate) mod seccomp;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::{SigHandler, Signal, signal};

pub(crate) use platform::*;

/// Gives `which` its default action, which the caller may have set to "ignore".
pub fn restore_default(which: Signal) {
    // SAFETY: no handler is installed. The call fails only for signals that cannot be changed.
    let _ = unsafe { signal(which, SigHandler::SigDfl) };
}

/// Runs `prepare` in the child before it executes. It may only make system calls.
pub fn before_exec(
    command: &mut Command,
    prepare: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: `prepare` neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}
