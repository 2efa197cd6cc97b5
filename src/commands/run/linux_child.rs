//! Supervising a command where a signal's sender is known.

use std::path::Path;
use std::process::{Child, ExitStatus};

use anyhow::{Context, Result};
use nix::libc::{SI_KERNEL, signalfd_siginfo};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getsid};
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

/// Looks for `folder` as a process whose root is `root` would.
pub(super) fn find_in_root(root: &Path, folder: &Path) -> rustix::io::Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let root = open(root, flags, Mode::empty())?;
    openat2(root, folder, flags, Mode::empty(), ResolveFlags::IN_ROOT).map(drop)
}

/// Waits for `child`, and passes the blocked `signals` on to it.
pub(super) fn wait(mut child: Child, signals: SigSet) -> Result<ExitStatus> {
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?;
    loop {
        if let Some(status) = child.try_wait().context("cannot wait for the command")? {
            return Ok(status);
        }
        match signals.read_signal() {
            Ok(Some(received)) => forward(&received, &child),
            Ok(None) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error).context("cannot wait for signals"),
        }
    }
}

fn forward(received: &signalfd_siginfo, child: &Child) {
    let Ok(signal) = Signal::try_from(received.ssi_signo.cast_signed()) else {
        return;
    };
    // A terminal signals the whole process group, but its hang-up only the session's leader.
    let leads_session = || getsid(None) == Ok(Pid::this());
    let already_has_it = match signal {
        Signal::SIGCHLD => return,
        Signal::SIGHUP if leads_session() => false,
        Signal::SIGALRM => false,
        _ => received.ssi_code == SI_KERNEL || received.ssi_pid == child.id(),
    };
    let pid = Pid::from_raw(child.id().cast_signed());
    if !already_has_it && let Err(error) = kill(pid, signal) {
        tracing::warn!("cannot pass {signal} on to the command: {error}");
    }
}
