//! Which signals a process heeds.

use nix::sys::signal::{SigHandler, SigSet, Signal, signal};

/// The signals that ask a server to stop, but for those that its caller ignores.
pub fn stop_signals() -> SigSet {
    let from_terminal = [Signal::SIGINT, Signal::SIGHUP].into_iter();
    let heeded = from_terminal.filter(|&signal| !is_ignored(signal));
    heeded.chain([Signal::SIGTERM]).collect()
}

/// Whether the caller has set `which` to "ignore", as nohup(1) does.
fn is_ignored(which: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and without a new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(which as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Gives `which` its default action, which the caller may have set to "ignore".
pub fn restore_default(which: Signal) {
    // SAFETY: no handler is installed. The call fails only for signals that cannot be changed.
    let _ = unsafe { signal(which, SigHandler::SigDfl) };
}
