//! The side of the user's own process: it has the keeper start the command, and passes signals on.

use std::fs::File;
use std::io;

use anyhow::{Context, Result, anyhow, bail};
use nix::libc::{SI_KERNEL, signalfd_siginfo};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{getpgrp, getpid, getsid, tcgetpgrp, tcsetpgrp};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::channel::Channel;
use crate::command::handled_signals;
use crate::keeper::{Order, Report};
use crate::{Ending, Failure, sys};

/// A forked process, and the line to it. Dropping this hangs up, and waits until it has ended.
pub(crate) struct Child {
    channel: Channel,
    /// Unless it is left to end by itself.
    id: Option<Pid>,
}

/// Why namespaces cannot be had, and what would allow them.
pub(crate) type Refusal = String;

impl Child {
    /// Runs `work` in a child, which then exits. The process must have no threads.
    pub(crate) fn fork(work: impl FnOnce(&Channel) -> Result<()>) -> Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        match sys::fork().context("cannot start a process")? {
            Some(id) => Ok(Self { channel, id: Some(id) }),
            None => {
                drop(channel);
                sys::exit_after(|| work(&theirs))
            }
        }
    }

    pub(crate) fn wait_until_ready(&self) -> Result<Result<(), Refusal>, Failure> {
        match self.channel.receive().map_err(|error| Failure::Unavailable(error.into()))? {
            Some(Report::Ready) => Ok(Ok(())),
            Some(Report::NoNamespace(refusal)) => Ok(Err(refusal)),
            Some(Report::BadInput(cause)) => Err(Failure::BadInput(anyhow!(cause))),
            Some(Report::Unavailable(cause)) => Err(Failure::Unavailable(anyhow!(cause))),
            Some(Report::Ended(_)) | None => {
                Err(Failure::BadInput(anyhow!("the process that was making the view has died")))
            }
        }
    }

    pub(crate) fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Lets it end by itself, and returns the line to it.
    pub(crate) fn leave(&mut self) -> &Channel {
        self.id = None;
        &self.channel
    }

    /// Has this keeper run the command to its end.
    pub(crate) fn supervise(&self, meanwhile: impl FnOnce()) -> Result<Ending> {
        let signals = SignalFd::with_flags(&handled_signals(), SfdFlags::SFD_CLOEXEC)?;
        let terminal = File::open("/dev/tty").ok().filter(|tty| tcgetpgrp(tty) == Ok(getpgrp()));
        self.channel.send(&Order::Start)?;
        meanwhile();
        let report = loop {
            if sys::wait_for_input(&self.channel, &signals)? {
                break self.channel.receive()?;
            }
            if let Some(signal) = signals.read_signal()?.as_ref().and_then(to_pass_on) {
                match self.channel.send(&Order::Signal(signal as i32)) {
                    // Its report is waiting.
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                    sent => sent?,
                }
            }
        };
        if let Some(Err(error)) = terminal.as_ref().map(take_back) {
            tracing::warn!("cannot take the terminal back: {error}");
        }
        match report {
            Some(Report::Ended(ending)) => Ok(ending),
            Some(Report::BadInput(cause) | Report::Unavailable(cause)) => bail!(cause),
            _ => bail!("the process that kept the command has died"),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        let wait = || Ok(retry_on_intr(|| waitpid(Some(id), WaitOptions::empty()))?);
        if let Err(error) = self.channel.hang_up().and_then(|()| wait()) {
            tracing::warn!("cannot wait for process {}: {error}", id.as_raw_pid());
        }
    }
}

fn to_pass_on(received: &signalfd_siginfo) -> Option<Signal> {
    let signal = Signal::try_from(received.ssi_signo.cast_signed()).ok()?;
    // A terminal signals the whole process group, but its hang-up only the session's leader.
    let already_has_it = match signal {
        Signal::SIGCHLD => return None,
        Signal::SIGHUP if getsid(None) == Ok(getpid()) => false,
        Signal::SIGALRM => false,
        _ => received.ssi_code == SI_KERNEL,
    };
    (!already_has_it).then_some(signal)
}

/// A shell in the sandbox cannot name our process group, so it cannot hand the terminal back.
fn take_back(terminal: &File) -> io::Result<()> {
    // Under another run, our own group has no number either.
    let is_dead = |group| killpg(group, None) == Err(nix::Error::ESRCH);
    if getpgrp().as_raw() == 0 || !tcgetpgrp(terminal).is_ok_and(is_dead) {
        return Ok(());
    }
    let before = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let taken = tcsetpgrp(terminal, getpgrp());
    before.thread_set_mask()?;
    Ok(taken?)
}
