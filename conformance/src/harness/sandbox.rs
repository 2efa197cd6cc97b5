//! The inside of a worker, which is three processes. The first makes the namespaces. The second
//! is their init: when it dies, so does every server, which frees whoever waits on one. The third
//! runs jobs, and is the only one that can hang.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rustix::mount::MountFlags;
use rustix::process::{self, Gid, Signal, Uid, WaitOptions};
use rustix::thread::{self, UnshareFlags};

use super::stage::{self, Job};
use crate::sys;

/// A tmpfs of the worker's own, so that servers leave nothing on the machine.
pub(super) const PRIVATE_FOLDER: &str = "/run";

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Role {
    Root,
    Rootless,
    Init,
    Serve,
}

/// Plays `role`. The number of the step being run is kept in the file `progress`.
pub(crate) fn play(role: Role, progress: &Path) -> Result<()> {
    let next = |role: &str| -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["worker", role]).arg(progress);
        Ok(command)
    };
    match role {
        Role::Root | Role::Rootless => {
            if matches!(role, Role::Rootless) {
                become_rootless()?;
            }
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            sys::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWPID)?;
            next("init")?.status()?;
        }
        Role::Init => {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            rustix::mount::mount("proc", "/proc", "proc", flags, None).context("/proc")?;
            stage::mount_tmpfs(Path::new(PRIVATE_FOLDER))?;
            let mut serve = next("serve")?;
            let serve = serve.env("XDG_RUNTIME_DIR", PRIVATE_FOLDER).spawn()?;
            let serve = process::Pid::from_child(&serve);
            while process::wait(WaitOptions::empty())?.is_none_or(|(ended, _)| ended != serve) {}
        }
        Role::Serve => serve(progress)?,
    }
    Ok(())
}

/// Enters a user namespace, waits for the parent to map its ids, and becomes its root.
fn become_rootless() -> Result<()> {
    sys::unshare(UnshareFlags::NEWUSER).context("cannot make a user namespace")?;
    println!();
    // Unbuffered, because what follows on this pipe is for another process.
    rustix::io::read(std::io::stdin(), &mut [0])?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    Ok(thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?)
}

fn serve(progress: &Path) -> Result<()> {
    let progress = File::options().write(true).open(progress)?;
    let report = |step: usize| Ok(progress.write_all_at(format!("{step:<20}").as_bytes(), 0)?);
    let mut output = BufWriter::with_capacity(1 << 16, std::io::stdout());
    let mut guest = None;
    for line in std::io::stdin().lines() {
        let job: Job = serde_json::from_str(&line?)?;
        serde_json::to_writer(&mut output, &stage::run(&job, &mut guest, report)?)?;
        writeln!(output)?;
        output.flush()?;
    }
    Ok(())
}
