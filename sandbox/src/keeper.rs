//! The keeper: the process that starts the command, inherits its orphans, and ends them all when
//! the command or the supervisor has ended.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{WaitOptions, getpid, wait};
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::command::handled_signals;
use crate::{Command, Ending, Failure};

/// How long the command's background processes get to finish.
const TIME_TO_FINISH: Duration = Duration::from_secs(2);
/// How long they then get to act on SIGTERM.
const TIME_TO_LEAVE: Duration = Duration::from_millis(500);

/// What the supervisor tells the keeper.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Start,
    Signal(i32),
}

/// What the supervisor is told.
#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Ready,
    NoNamespace(String),
    BadInput(String),
    Unavailable(String),
    Ended(Ending),
}

impl From<Failure> for Report {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::BadInput(error) => Self::BadInput(format!("{error:#}")),
            Failure::Unavailable(error) => Self::Unavailable(format!("{error:#}")),
        }
    }
}

/// Keeps Ctrl-Z from stopping this process, which the command may need in order to suspend.
pub(crate) fn ignore_job_control() -> nix::Result<()> {
    SigSet::from_iter([Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU]).thread_block()
}

/// Waits for the order to start, and keeps the process that `spawn` gives. Its inner error is the
/// command's own.
pub(crate) fn keep(
    supervisor: &Channel,
    command: &Command,
    spawn: impl FnOnce() -> Result<io::Result<u32>>,
) -> Result<()> {
    if supervisor.receive::<Order>()?.is_none() {
        return Ok(());
    }
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let signals = SignalFd::with_flags(&handled_signals(), flags)?;
    let report = match command.require_folder().and_then(|()| spawn()) {
        Err(error) => Some(Failure::BadInput(error).into()),
        Ok(Err(error)) => Some(Report::Ended(Ending::unstarted(command, &error))),
        Ok(Ok(id)) => {
            let command = Pid::from_raw(id.cast_signed());
            let delivered = SigSet::empty();
            let ending = Keeper { supervisor, signals, command, status: None, delivered }.watch();
            kill_all().context("cannot end the command's processes")?;
            ending?.map(Report::Ended)
        }
    };
    Ok(report.map_or(Ok(()), |report| supervisor.send(&report))?)
}

struct Keeper<'a> {
    supervisor: &'a Channel,
    signals: SignalFd,
    command: Pid,
    status: Option<ExitStatus>,
    /// What the command sent to its whole process group, and the supervisor will send back.
    delivered: SigSet,
}

enum Woken {
    ByEvent,
    ByDeadline,
    /// The supervisor has gone.
    Orphaned,
}

impl Keeper<'_> {
    /// `None` if the supervisor went first.
    fn watch(mut self) -> Result<Option<Ending>> {
        let mut ending = loop {
            self.reap()?;
            if let Some(status) = self.status {
                break Ending::of(status);
            }
            if let Woken::Orphaned = self.sleep(None)? {
                return Ok(None);
            }
        };
        if !self.all_end_within(TIME_TO_FINISH)? {
            ending.remark = Some("the command left processes running, which were ended".into());
            signal_all(Signal::SIGTERM)?;
            self.all_end_within(TIME_TO_LEAVE)?;
        }
        Ok(Some(ending))
    }

    fn all_end_within(&mut self, time: Duration) -> Result<bool> {
        let deadline = Instant::now() + time;
        while self.reap()? {
            if !matches!(self.sleep(Some(deadline))?, Woken::ByEvent) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns whether any child is left.
    fn reap(&mut self) -> io::Result<bool> {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((child, status))) if child.as_raw_pid() == self.command.as_raw() => {
                    self.status.get_or_insert(ExitStatus::from_raw(status.as_raw()));
                }
                Ok(Some(_)) => {}
                Ok(None) => return Ok(true),
                Err(Errno::CHILD) => return Ok(false),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn sleep(&mut self, deadline: Option<Instant>) -> Result<Woken> {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.map(Timespec::try_from).transpose()?;
        let mut sources = [
            PollFd::new(self.supervisor, PollFlags::IN),
            PollFd::new(&self.signals, PollFlags::IN),
        ];
        if retry_on_intr(|| poll(&mut sources, timeout.as_ref()))? == 0
            || left == Some(Duration::ZERO)
        {
            return Ok(Woken::ByDeadline);
        }
        let has_order = !sources[0].revents().is_empty();
        while let Some(received) = self.signals.read_signal()? {
            if received.ssi_pid.cast_signed() == self.command.as_raw() {
                self.delivered.add(Signal::try_from(received.ssi_signo.cast_signed())?);
            }
        }
        match has_order.then(|| self.supervisor.receive()).transpose()? {
            Some(None) => return Ok(Woken::Orphaned),
            Some(Some(Order::Signal(number))) => self.pass_on(Signal::try_from(number)?),
            Some(Some(Order::Start)) | None => {}
        }
        Ok(Woken::ByEvent)
    }

    fn pass_on(&mut self, signal: Signal) {
        if self.delivered.contains(signal) {
            self.delivered.remove(signal);
        } else if self.status.is_none()
            && let Err(error) = kill(self.command, signal)
        {
            tracing::warn!("cannot pass {signal} on to the command: {error}");
        }
    }
}

/// The children of each that dies become ours, so this goes on until none is left.
fn kill_all() -> io::Result<()> {
    loop {
        signal_all(Signal::SIGKILL)?;
        match wait(WaitOptions::empty()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(Errno::CHILD) => return Ok(()),
            Err(errno) => return Err(errno.into()),
        }
    }
}

fn signal_all(signal: Signal) -> io::Result<()> {
    // In a namespace of our own, -1 stands for all of the command's processes and no other.
    let targets = if getpid().is_init() { vec![-1] } else { children()? };
    targets.into_iter().try_for_each(|target| match kill(Pid::from_raw(target), signal) {
        Ok(()) | Err(nix::Error::ESRCH) => Ok(()),
        Err(error) => Err(error.into()),
    })
}

fn children() -> io::Result<Vec<i32>> {
    let mut children = Vec::new();
    for thread in fs::read_dir("/proc/self/task")? {
        match fs::read_to_string(thread?.path().join("children")) {
            // That thread has just ended, and its children have passed to another.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            list => children.extend(list?.split(' ').filter_map(|id| id.parse::<i32>().ok())),
        }
    }
    Ok(children)
}
