//! Running a program whose changes to files are recorded, and one of them is stopped.

use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, geteuid, kill_process};

use crate::calls::{self, Call};
use crate::{disk, sys};

/// What happens in the place of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Kill,
    Fail(i32),
    PowerCut,
}

#[derive(Default)]
struct Recording {
    /// The fault, and the number of its call, from 1.
    fault: Option<(Fault, usize)>,
    calls: Vec<Call>,
}

pub(crate) struct Injector {
    recording: Arc<Mutex<Recording>>,
    supervisor: JoinHandle<Result<()>>,
}

impl Injector {
    /// Starts `command`. Calls count if they name a file in one of the folders `under`.
    pub(crate) fn spawn(
        mut command: Command,
        under: Vec<PathBuf>,
        fault: Option<(Fault, usize)>,
    ) -> Result<(Self, Child)> {
        let (send, receive) = mpsc::channel();
        // A filter stays with its thread for good, so it gets one of its own.
        let starter = thread::spawn(move || -> Result<Child> {
            // Root needs no such promise, and so its commands can still use fusermount3.
            if !geteuid().is_root() {
                rustix::thread::set_no_new_privs(true)?;
            }
            send.send(
                sys::intercept(calls::numbers()).context("cannot install a seccomp filter")?,
            )?;
            command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))
        });
        let recording = Arc::new(Mutex::new(Recording { fault, calls: Vec::new() }));
        let shared = recording.clone();
        let supervisor = thread::spawn(move || supervise(&receive.recv()?, &under, &shared));
        Ok((Self { recording, supervisor }, joined(starter)?))
    }

    /// Returns the calls so far, and counts from 1 again.
    pub(crate) fn restart(&self, fault: Option<(Fault, usize)>) -> Vec<Call> {
        let fresh = Recording { fault, calls: Vec::new() };
        std::mem::replace(&mut *self.recording.lock().unwrap(), fresh).calls
    }

    /// Waits for all that the command started. The command itself must have been waited for.
    pub(crate) fn finish(self) -> Result<Vec<Call>> {
        joined(self.supervisor)?;
        Ok(std::mem::take(&mut self.recording.lock().unwrap().calls))
    }
}

fn joined<T>(thread: JoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread of the injector panicked"))?
}

fn supervise(
    listener: &std::os::fd::OwnedFd,
    under: &[PathBuf],
    recording: &Mutex<Recording>,
) -> Result<()> {
    let counts = |call: &Call| {
        let is_inside = |path: &PathBuf| under.iter().any(|folder| path.starts_with(folder));
        call.paths.iter().any(|path| is_inside(path) && !path.starts_with("/dev"))
    };
    // The caller was killed or interrupted meanwhile.
    let is_gone = |error: &std::io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT));
    loop {
        let mut waiting = [PollFd::new(listener, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut waiting, None))?;
        if !waiting[0].revents().contains(PollFlags::IN) {
            return Ok(());
        }
        let stopped = match sys::next_call(listener) {
            Err(error) if is_gone(&error) => continue,
            other => other?,
        };
        let fault = Call::decode(&stopped).filter(counts).and_then(|call| {
            let mut recording = recording.lock().unwrap();
            recording.calls.push(call);
            recording.fault.filter(|&(_, at)| at == recording.calls.len())
        });
        let errno = match fault {
            None => None,
            Some((Fault::Fail(errno), _)) => Some(errno),
            Some((fault, _)) => {
                if fault == Fault::PowerCut {
                    disk::cut_power(true)?;
                }
                // A thread's id stands for its whole process.
                kill_process(Pid::from_raw(stopped.pid as _).ok_or(Errno::SRCH)?, Signal::KILL)?;
                continue;
            }
        };
        match sys::answer(listener, stopped.id, errno) {
            Err(error) if is_gone(&error) => {}
            other => other?,
        }
    }
}
