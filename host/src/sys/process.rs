//! Setting up this process, or one that it starts.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Runs `prepare` in the child before it executes. It may only make system calls.
pub fn before_exec(
    command: &mut Command,
    prepare: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: `prepare` neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Lets go of the caller's terminal and pipes, which it may be reading to their end.
pub fn leave_session() -> io::Result<()> {
    rustix::process::setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// Lets this process open as many files as its hard limit allows.
pub fn raise_descriptor_limit() -> rustix::io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // `OPEN_MAX`: setrlimit(2) may refuse more there, though the hard limit is infinite.
    let current = maximum.into_iter().chain(cfg!(target_os = "macos").then_some(10240)).min();
    setrlimit(Resource::Nofile, Rlimit { current, maximum })
}

/// Waits until one of the two can be read, and returns whether `this` can.
pub fn wait_for_input(this: impl AsFd, other: impl AsFd) -> io::Result<bool> {
    let mut sources = [PollFd::new(&this, PollFlags::IN), PollFd::new(&other, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
    Ok(!sources[0].revents().is_empty())
}
