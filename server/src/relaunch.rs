//! Detaching a server that cannot fork once it has mounted, as on macOS.
//!
//! The command starts itself again and waits. The second process has the same stdout and stderr
//! until it has mounted, and as its stdin a socket on which it says so.

use std::env;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Context, Result, bail};

const MARK: &str = "PLYFS_RELAUNCHED";

pub(crate) fn is_second() -> bool {
    env::var_os(MARK).is_some()
}

/// Returns once the second process serves. If that fails it has said why, and this one exits too.
pub(crate) fn start_second() -> Result<()> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut server = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(MARK, "1")
        .stdin(OwnedFd::from(theirs))
        .spawn()
        .context("cannot start the server process")?;
    if ours.read_exact(&mut [0]).is_ok() {
        return Ok(());
    }
    let status = server.wait()?;
    match status.code() {
        Some(code) => std::process::exit(code),
        None => bail!("the server process ended with {status}"),
    }
}

/// Lets the first process return, once `leave` has let go of the caller's terminal and pipes.
pub(crate) fn release_first(leave: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let first = rustix::io::fcntl_dupfd_cloexec(io::stdin(), 3)?;
    leave()?;
    if let Err(error) = rustix::io::write(first, b"\n") {
        tracing::debug!("nobody waits for this mount any more: {error}");
    }
    Ok(())
}
