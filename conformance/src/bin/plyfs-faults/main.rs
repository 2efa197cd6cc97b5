//! Kills a program or fails its system calls from outside, and checks what plyfs then leaves.

mod calls;
mod cases;
mod disk;
mod inject;
mod mount;
mod order;
mod suite;
mod sys;
mod tree;
mod trial;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, ValueEnum};

use crate::inject::{Fault, Injector};

/// The injector itself failed, or the fault was never reached.
const TROUBLE: u8 = 125;

/// Kills a program or fails its system calls, at each change that it makes to files
#[derive(Parser)]
#[command(after_help = "Example: plyfs-faults run --plyfs target/debug/plyfs rename")]
enum Cli {
    /// Interrupt each change of a plyfs mount at every step, and compare with the kernel
    #[command(after_help = "Example: plyfs-faults run --plyfs target/debug/plyfs user/rename")]
    Run(suite::Suite),
    /// Print how many calls of a command change files; its output and the calls go to stderr
    #[command(after_help = "Example: plyfs-faults count -- cp -a old new")]
    Count(Subject),
    /// Kill the process that is about to make call N; exit as the command does
    #[command(after_help = "Example: plyfs-faults kill-at 3 -- cp -a old new")]
    KillAt {
        /// The call, from 1
        n: NonZeroUsize,
        #[command(flatten)]
        subject: Subject,
    },
    /// Fail call N; exit as the command does
    #[command(after_help = "Example: plyfs-faults fail-at 3 ENOSPC -- cp -a old new")]
    FailAt {
        /// The call, from 1
        n: NonZeroUsize,
        /// What the call fails with
        #[arg(ignore_case = true)]
        errno: Failure,
        #[command(flatten)]
        subject: Subject,
    },
}

#[derive(Clone, Copy, ValueEnum)]
#[repr(i32)]
enum Failure {
    Enospc = libc::ENOSPC,
    Eio = libc::EIO,
}

#[derive(Args)]
struct Subject {
    /// Count only the calls on files in these folders
    #[arg(long, value_name = "DIR", default_value = "/")]
    under: Vec<PathBuf>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Subject {
    fn run(&self, fault: Option<(Fault, usize)>) -> Result<u8> {
        let real = |dir: &PathBuf| dir.canonicalize().with_context(|| format!("--under {dir:?}"));
        let under = self.under.iter().map(real).collect::<Result<_>>()?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        if fault.is_none() {
            command.stdout(std::io::stderr());
        }
        let (injector, mut child) = Injector::spawn(command, under, fault)?;
        let status = child.wait()?;
        let calls = injector.finish()?;
        if let Some((_, at)) = fault {
            ensure!(calls.len() >= at, "the command made only {} calls", calls.len());
            eprintln!("plyfs-faults: stopped call {at}: {}", calls[at - 1]);
        } else {
            (1..).zip(&calls).for_each(|(at, call)| eprintln!("{at:4} {call}"));
            println!("{}", calls.len());
        }
        Ok(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8)
    }
}

fn main() -> ExitCode {
    let status = match Cli::parse() {
        Cli::Run(suite) => suite.run().map(|held| u8::from(!held)),
        Cli::Count(subject) => subject.run(None),
        Cli::KillAt { n, subject } => subject.run(Some((Fault::Kill, n.get()))),
        Cli::FailAt { n, errno, subject } => subject.run(Some((Fault::Fail(errno as _), n.get()))),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        eprintln!("plyfs-faults: {error:#}");
        TROUBLE
    }))
}
