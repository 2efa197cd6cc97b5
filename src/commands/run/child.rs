//! Starts the command as if the user had, and passes signals and its exit status on.

use std::ffi::{CString, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, ExitStatus};

use anyhow::{Result, ensure};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{self, Resource, Rlimit};

use crate::{output, sys};

/// The signals that the supervisor takes in, so that none of them ends it before the command.
fn handled() -> SigSet {
    use Signal::*;
    SigSet::from_iter([
        SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH,
    ])
}

/// What the command should inherit from our caller, and which serving changes.
#[derive(Clone, Copy)]
pub(super) struct Inheritance {
    umask: Mode,
    descriptors: Rlimit,
    blocked: SigSet,
}

impl Inheritance {
    /// Also blocks the handled signals, so it must come before any thread starts.
    pub(super) fn capture() -> Result<Self> {
        // While it is ignored, the command's exit status would be thrown away.
        sys::restore_default(Signal::SIGCHLD);
        let umask = process::umask(Mode::empty());
        process::umask(umask);
        Ok(Self {
            umask,
            descriptors: process::getrlimit(Resource::Nofile),
            blocked: handled().thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
        })
    }

    fn restore(self) -> io::Result<()> {
        process::umask(self.umask);
        process::setrlimit(Resource::Nofile, self.descriptors)?;
        Ok(self.blocked.thread_set_mask()?)
    }
}

/// Where the command starts.
pub(super) struct Start {
    /// Its root folder, unless that stays as it is.
    pub root: Option<PathBuf>,
    /// Its working directory, under that root.
    pub folder: PathBuf,
    /// Its whole environment, unless it inherits ours.
    pub environment: Option<Vec<(OsString, OsString)>>,
}

/// Runs `words` to its end. A command that cannot start gets the status that a shell would give.
pub(super) fn supervise(
    words: &[OsString],
    start: &Start,
    inheritance: Inheritance,
) -> Result<ExitStatus> {
    let found = match &start.root {
        #[cfg(target_os = "linux")]
        Some(root) => super::linux_child::find_in_root(root, &start.folder),
        _ => rustix::fs::stat(start.folder.join(".")).map(drop),
    };
    ensure!(
        !matches!(found, Err(Errno::NOENT | Errno::NOTDIR)),
        "the current folder {:?} does not exist in the view; start from another",
        start.folder
    );
    let child = match spawn(words, start, inheritance) {
        Ok(child) => child,
        Err(error) => {
            output::note(format_args!("cannot run {:?}: {error}", words[0]));
            let missing = error.kind() == ErrorKind::NotFound;
            return Ok(ExitStatus::from_raw(if missing { 127 } else { 126 } << 8));
        }
    };
    #[cfg(target_os = "linux")]
    if !plyfs_overlay::PORTABLE {
        return super::linux_child::wait(child, handled());
    }
    super::plain_child::wait(child, handled())
}

fn spawn(words: &[OsString], start: &Start, inheritance: Inheritance) -> io::Result<Child> {
    let c_path = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let root = start.root.as_deref().map(c_path).transpose()?;
    let folder = c_path(&start.folder)?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    if let Some(environment) = &start.environment {
        command.env_clear().envs(environment.iter().cloned());
    } else if std::env::current_dir()? != start.folder {
        command.env("PWD", &start.folder);
    }
    sys::before_exec(&mut command, move || {
        // Without its server the command could only fail.
        #[cfg(target_os = "linux")]
        process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
        root.as_deref().map_or(Ok(()), super::namespace::change_root)?;
        // Even where the path is the same, because the inherited folder lies under the view.
        process::chdir(folder.as_c_str())?;
        inheritance.restore()
    });
    command.spawn()
}

/// Ends as the command did. A shell stops a loop only if its child really died of Ctrl-C.
pub(super) fn pass_on(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    if let Ok(signal) = Signal::try_from(number) {
        sys::restore_default(signal);
        // Our own core dump would land in the real folder. If a step fails, the code below serves.
        let _ = sys::forbid_core_dump()
            .map(|()| SigSet::from(signal).thread_unblock().and(raise(signal)));
    }
    ExitCode::from(128 + number as u8)
}
