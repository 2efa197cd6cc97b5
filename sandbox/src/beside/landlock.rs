//! Confinement on Linux without a namespace. Landlock refuses every write outside the view, and
//! the attribute guard refuses what Landlock lets pass.

use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::mpsc;
use std::{fs, io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope,
};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::process::{getpid, set_child_subreaper};
use rustix::stdio::{stderr, stdout};

use super::{Limits, attribute_guard};
use crate::services::DEVICES;
use crate::supervisor::Child;
use crate::{Command, Ending, Network, keeper, sys};

/// A keeper that waits to start the command.
pub(super) struct Confined(Child);

impl Confined {
    pub(super) fn prepare(command: Command, limits: Limits) -> Result<Self> {
        ensure!(limits.network == Network::Host, "--network none needs a network namespace");
        let rules = no_writes().map_err(|_| {
            anyhow!(
                "the real files cannot be protected, as Landlock is off or older than Linux 6.2 \
                 (add `landlock` to the boot parameter lsm=)"
            )
        })?;
        let keeper = Child::fork(|supervisor| {
            keeper::ignore_job_control()?;
            set_child_subreaper(Some(getpid()))?;
            // Or the command could take over the threads that are not confined.
            sys::forbid_core_dump()?;
            keeper::keep(supervisor, &command, || spawn(&command, limits, rules))
        });
        keeper.map(Self)
    }

    pub(super) fn run(self, meanwhile: impl FnOnce()) -> Result<Ending> {
        self.0.supervise(meanwhile)
    }
}

fn no_writes() -> Result<RulesetCreated> {
    // Before this version, any file could be truncated.
    let rules = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let rules = rules.handle_access(AccessFs::from_write(ABI::V3))?;
    Ok(rules
        .set_compatibility(CompatLevel::BestEffort)
        .scope(Scope::AbstractUnixSocket)?
        .create()?)
}

fn scopes_sockets() -> bool {
    let rules = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    rules.scope(Scope::AbstractUnixSocket).is_ok()
}

/// Both kinds of confinement hold for one thread and its children. So the command gets a thread
/// to start from, and the others stay free to judge its calls and to end it.
fn spawn(command: &Command, limits: Limits, rules: RulesetCreated) -> Result<io::Result<u32>> {
    let (tell, told) = mpsc::channel();
    let (command, writable) = (command.clone(), limits.writable.clone());
    thread::Builder::new().name("confined".into()).spawn(move || {
        let listener = restrict(rules, &writable).and_then(|()| Ok(attribute_guard::install()?));
        drop(tell.send(listener.map(|listener| (listener, command.spawn().map(|it| it.id())))));
        // The command dies with the thread that started it.
        loop {
            thread::park();
        }
    })?;
    let (listener, spawned) = told.recv()?.context("cannot confine the command")?;
    let judge = thread::Builder::new().name("attributes".into());
    judge.spawn(move || attribute_guard::judge(&listener, &limits, scopes_sockets()))?;
    Ok(spawned)
}

fn restrict(mut rules: RulesetCreated, writable: &[PathBuf]) -> Result<()> {
    let contents = AccessFs::WriteFile | AccessFs::Truncate;
    for path in writable {
        let access = if path.is_dir() { AccessFs::from_write(ABI::V3) } else { contents };
        rules = rules.add_rule(PathBeneath::new(PathFd::new(path)?, access))?;
    }
    for pattern in DEVICES.into_iter().chain(["/dev/ptmx", "/dev/pts"]) {
        for device in glob::glob(pattern)? {
            rules = rules.add_rule(PathBeneath::new(PathFd::new(device?)?, contents))?;
        }
    }
    // Programs open /dev/stdout anew. Only a file that has a path needs a rule for that.
    for stream in [stdout(), stderr()] {
        let path = fs::read_link(format!("/proc/self/fd/{}", stream.as_raw_fd()))?;
        let is_written = fcntl_getfl(stream)? & OFlags::ACCMODE != OFlags::RDONLY;
        if is_written && path.is_absolute() && path.exists() {
            rules = rules.add_rule(PathBeneath::new(stream, contents))?;
        }
    }
    rules.restrict_self()?;
    Ok(())
}
