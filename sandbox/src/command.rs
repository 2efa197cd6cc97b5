//! Starts the command as if the user had, and ends as it did.

use std::ffi::OsString;
use std::io::{self, ErrorKind, PipeWriter};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode, ExitStatus, Stdio};
use std::sync::Arc;

use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};
use nix::unistd::{getpgrp, getpid, setpgid, tcgetpgrp, tcsetpgrp};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use serde::{Deserialize, Serialize};

use crate::sys;

/// The signals that plyfs takes in, so that none of them ends it before the command.
pub(crate) fn handled_signals() -> SigSet {
    use Signal::*;
    SigSet::from_iter([
        SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH,
    ])
}

/// Who a command runs as.
#[derive(Clone)]
pub struct Credentials {
    /// The user.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The further groups, unless they must stay as they are.
    pub groups: Option<Vec<u32>>,
}

/// A program to run, and how it starts.
#[derive(Clone)]
pub struct Command {
    pub(crate) words: Vec<OsString>,
    /// The working directory, as the view names it.
    pub folder: PathBuf,
    /// The whole environment.
    pub environment: Vec<(OsString, OsString)>,
    /// Who it runs as, if not the caller.
    pub credentials: Option<Credentials>,
    /// Its stdout and stderr, if not the caller's. It then has no input.
    pub(crate) outputs: Option<Arc<[PipeWriter; 2]>>,
    /// Whether it starts in the foreground of the terminal that it reads.
    has_terminal: bool,
    // What it inherits from our caller, and serving changes.
    umask: Mode,
    descriptors: Rlimit,
    blocked: SigSet,
}

impl Command {
    /// Takes the rest from this process. It also blocks the signals that are passed on to the
    /// command, so it must come before any thread starts.
    pub fn new(words: Vec<OsString>, folder: PathBuf) -> io::Result<Self> {
        if words.is_empty() {
            return Err(ErrorKind::InvalidInput.into());
        }
        // While it is ignored, the command's exit status would be thrown away.
        sys::restore_default(Signal::SIGCHLD);
        let mask = umask(Mode::empty());
        umask(mask);
        Ok(Self {
            words,
            folder,
            environment: std::env::vars_os().collect(),
            credentials: None,
            outputs: None,
            has_terminal: tcgetpgrp(io::stdin()) == Ok(getpgrp()),
            umask: mask,
            descriptors: getrlimit(Resource::Nofile),
            blocked: handled_signals().thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
        })
    }

    /// Lets signals end this process again, once the command has ended.
    pub fn unblock_signals(&self) -> io::Result<()> {
        Ok(self.blocked.thread_set_mask()?)
    }

    /// The program and its arguments.
    pub fn words(&self) -> &[OsString] {
        &self.words
    }

    /// The umask that it starts with.
    pub fn umask(&self) -> impl std::fmt::Display + use<> {
        self.umask.bits()
    }

    /// Lets the signals that [`new`](Self::new) has blocked end this process during `work`.
    pub fn interruptibly<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        let handled = self.blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let outcome = work();
        Ok(handled.thread_set_mask().map(|()| outcome)?)
    }

    /// The value that the command gets for the variable `name`.
    pub(crate) fn variable(&self, name: &str) -> Option<PathBuf> {
        let (_, value) = self.environment.iter().rfind(|(known, _)| known == name)?;
        Some(value.into())
    }

    /// The real path that the variable `name` leads to, if any.
    pub(crate) fn place(&self, name: &str) -> Option<PathBuf> {
        self.variable(name).filter(|path| path.is_absolute())?.canonicalize().ok()
    }

    pub(crate) fn spawn(&self) -> io::Result<process::Child> {
        let mut command = process::Command::new(&self.words[0]);
        command.args(&self.words[1..]).current_dir(&self.folder);
        command.env_clear().envs(self.environment.iter().cloned());
        if let Some([stdout, stderr]) = self.outputs.as_deref() {
            command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        }
        #[cfg(target_os = "linux")]
        if let Some(Credentials { uid, gid, groups }) = self.credentials.clone() {
            // First, since a change of user would undo `die_with_parent`.
            sys::before_exec(&mut command, move || sys::become_user(uid, gid, groups.as_deref()));
        }
        let Self { umask: mask, descriptors, blocked, .. } = *self;
        // In a process namespace, a group from outside has the number 0.
        let needs_group = self.has_terminal
            && self.outputs.is_none()
            && getpgrp().as_raw() == 0
            && self.is_almquist_shell();
        sys::before_exec(&mut command, move || {
            if needs_group {
                setpgid(getpid(), getpid())?;
                tcsetpgrp(rustix::stdio::stdin(), getpid())?;
            }
            #[cfg(target_os = "linux")]
            sys::die_with_parent()?;
            umask(mask);
            setrlimit(Resource::Nofile, descriptors)?;
            Ok(blocked.thread_set_mask()?)
        });
        command.spawn()
    }

    /// Interactive, these fail at their exit unless they can name the process group that they
    /// started in. They leave it at once, so they may as well start in one of their own.
    fn is_almquist_shell(&self) -> bool {
        let names = self.words.iter().map(|word| Path::new(word).file_name().unwrap_or_default());
        let mut names = names.skip_while(|name| *name == "busybox");
        names.next().is_some_and(|name| ["sh", "dash", "ash"].iter().any(|shell| name == *shell))
            && names.all(|option| ["-i", "-l", "-il", "-li"].iter().any(|known| option == *known))
    }

    /// Fails unless the working directory is there, which a shell would not blame on the program.
    pub(crate) fn require_folder(&self) -> anyhow::Result<()> {
        match self.folder.join(".").metadata() {
            Ok(_) => Ok(()),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                anyhow::bail!(
                    "the folder {:?} does not exist in the view; start from another, or give it with -w",
                    self.folder
                )
            }
            Err(error) => anyhow::bail!("cannot enter {:?} in the view: {error}", self.folder),
        }
    }
}

/// How a command ended.
#[derive(Serialize, Deserialize)]
pub struct Ending {
    wait_status: i32,
    /// What the user should be told besides.
    pub remark: Option<String>,
}

impl Ending {
    pub(crate) fn of(status: ExitStatus) -> Self {
        Self { wait_status: status.into_raw(), remark: None }
    }

    /// With the status that a shell would give.
    #[cfg(target_os = "linux")]
    pub(crate) fn unstarted(command: &Command, error: &io::Error) -> Self {
        Self {
            wait_status: if error.kind() == ErrorKind::NotFound { 127 } else { 126 } << 8,
            remark: Some(format!("cannot run {:?}: {error}", command.words[0])),
        }
    }

    /// The command's exit status.
    pub fn status(&self) -> ExitStatus {
        ExitStatus::from_raw(self.wait_status)
    }
}

/// Ends as the command did. A shell stops a loop only if its child really died of Ctrl-C.
pub fn exit_like(status: ExitStatus) -> ExitCode {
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
