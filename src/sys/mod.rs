//! The calls that Rust cannot check, and those that differ between platforms.
#![expect(unsafe_code)]

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod platform;

use nix::libc;
use nix::sys::signal::Signal;

pub(crate) use platform::*;

/// Whether the caller has set `which` to "ignore", as nohup(1) does.
pub(crate) fn is_ignored(which: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and without a new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(which as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
