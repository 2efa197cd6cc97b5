//! Confinement on macOS, by the system's sandbox. It holds for every process that the command
//! starts, also after plyfs has ended.

use std::ffi::OsString;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Limits;
use crate::command::handled_signals;
use crate::{Command, Ending, Network};

const PROFILE: &str = r#"(version 1)
(allow default)
(deny file-write*)
(allow file-write-data (regex #"^/dev/(null|zero|u?random|tty.*|ptmx|fd/.*|dtracehelper)$"))
(deny network-outbound (remote unix-socket))
(deny job-creation)
(deny appleevent-send)
(deny lsopen)
(deny user-preference-write)
"#;
const LOOPBACK_ALONE: &str = r#"(deny network-outbound (remote ip))
(allow network-outbound (remote ip "localhost:*"))
"#;

/// The command, behind `sandbox-exec`.
pub(super) struct Confined(Command);

impl Confined {
    pub(super) fn prepare(mut command: Command, limits: Limits) -> Result<Self> {
        let mut profile = PROFILE.to_owned();
        if limits.network == Network::Loopback {
            profile += LOOPBACK_ALONE;
        }
        // Paths go in as parameters, which need no quoting.
        let mut words = vec![OsString::from("/usr/bin/sandbox-exec")];
        let writable = limits.writable.iter().map(|path| (path, "file-write* network-outbound"));
        let sockets = limits.sockets.iter().map(|path| (path, "network-outbound"));
        for (number, (path, rights)) in writable.chain(sockets).enumerate() {
            profile += &format!("(allow {rights} (subpath (param \"P{number}\")))\n");
            let mut parameter = OsString::from(format!("P{number}="));
            parameter.push(path);
            words.extend(["-D".into(), parameter]);
        }
        words.extend(["-p".into(), profile.into(), "--".into()]);
        command.words.splice(..0, words);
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
