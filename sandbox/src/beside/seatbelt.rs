//! Confinement on macOS, by the system's sandbox. It holds for every process that the command
//! starts, also after plyfs has ended.

use std::fs::File;
use std::process;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, ttyname};
use rustix::stdio::{stderr, stdin, stdout};

use super::{Limits, seatbelt_profile};
use crate::command::handled_signals;
use crate::{Command, Ending};

const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";
/// `sandbox-exec` has a status of its own for a program that is missing. A shell gives the usual ones.
const THROUGH_SHELL: [&str; 4] = ["/bin/sh", "-c", r#"exec "$@""#, "plyfs"];

/// The command, behind `sandbox-exec`.
pub(super) struct Confined(Command);

impl Confined {
    /// Tries the profile first, since a refusal would later pass for the command's own failure.
    pub(super) fn prepare(mut command: Command, limits: Limits) -> Result<Self> {
        let terminal = [stdin(), stdout(), stderr()].into_iter().find_map(|it| ttyname(it).ok());
        let arguments = seatbelt_profile::arguments(&limits, terminal.as_deref());
        let mut trial = process::Command::new(SANDBOX_EXEC);
        let trial = trial.args(&arguments).arg("/usr/bin/true").output();
        let trial = trial.context("the real files cannot be protected without sandbox-exec")?;
        ensure!(
            trial.status.success(),
            "the real files cannot be protected, as sandbox-exec failed with {}: {}; macOS allows \
             no sandbox inside another, so start plyfs outside any",
            trial.status,
            String::from_utf8_lossy(&trial.stderr).trim()
        );
        let before = [SANDBOX_EXEC.into()].into_iter().chain(arguments);
        command.words.splice(..0, before.chain(THROUGH_SHELL.map(Into::into)));
        Ok(Self(command))
    }

    pub(super) fn run(self, meanwhile: impl FnOnce()) -> Result<Ending> {
        self.0.require_folder()?;
        let mut child = self.0.spawn().context("cannot run sandbox-exec")?;
        let pid = Pid::from_raw(child.id().cast_signed());
        let ended = Arc::new(AtomicBool::new(false));
        let seen = ended.clone();
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            while let Ok(signal) = handled_signals().wait() {
                if !seen.load(SeqCst)
                    && !already_has(signal)
                    && let Err(error) = kill(pid, signal)
                {
                    tracing::warn!("cannot pass {signal} on to the command: {error}");
                }
            }
        })?;
        meanwhile();
        let status = child.wait().context("cannot wait for the command");
        ended.store(true, SeqCst);
        status.map(Ending::of)
    }
}

/// The sender is unknown. In the foreground, these most likely came from the terminal, to both.
fn already_has(signal: Signal) -> bool {
    let is_ours = |tty| rustix::termios::tcgetpgrp(tty) == Ok(rustix::process::getpgrp());
    match signal {
        Signal::SIGCHLD => true,
        Signal::SIGINT | Signal::SIGQUIT | Signal::SIGWINCH => {
            File::open("/dev/tty").is_ok_and(is_ours)
        }
        _ => false,
    }
}
