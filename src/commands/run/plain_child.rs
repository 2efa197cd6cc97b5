//! Supervising a command with POSIX's calls alone.

use std::fs::File;
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

/// Waits for `child`, and passes the blocked `signals` on to it.
pub(super) fn wait(mut child: Child, signals: SigSet) -> Result<ExitStatus> {
    let pid = Pid::from_raw(child.id().cast_signed());
    let ended = Arc::new(AtomicBool::new(false));
    let seen = ended.clone();
    crate::server::spawn("signals", move || {
        while let Ok(signal) = signals.wait() {
            if !seen.load(SeqCst)
                && !already_has(signal)
                && let Err(error) = kill(pid, signal)
            {
                tracing::warn!("cannot pass {signal} on to the command: {error}");
            }
        }
    })?;
    let status = child.wait().context("cannot wait for the command");
    ended.store(true, SeqCst);
    status
}

/// The sender is unknown. In the foreground, these most likely came from the terminal, to both.
fn already_has(signal: Signal) -> bool {
    let is_ours = |tty| rustix::termios::tcgetpgrp(tty) == Ok(rustix::process::getpgrp());
    match signal {
        Signal::SIGCHLD => true,
        Signal::SIGINT | Signal::SIGQUIT | Signal::SIGWINCH => {
            File::open("/dev/tty").is_ok_and(is_ours)
        }
        _ => false,
    }
}
