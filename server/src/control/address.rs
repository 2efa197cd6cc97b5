//! Where a mount's server listens.
//!
//! The socket's name is `plyfs/MAJOR:MINOR/START`. The device finds it from the mount table, without
//! a FUSE request. The start time keeps it apart from a server that is still exiting with the same
//! device number, and from a name that someone took in advance.
//!
//! On Linux the name is abstract, so it needs no folder and vanishes with its server. The portable
//! form is a file in `/tmp`, the one place that every user and session agrees on.

use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use plyfs_overlay::PORTABLE;
use rustix::time::{ClockId, clock_gettime};

const FOLDER: &str = "/tmp";

fn prefix((major, minor): (u32, u32)) -> String {
    format!("plyfs/{major}:{minor}/")
}

fn file_of(name: &str) -> PathBuf {
    Path::new(FOLDER).join(format!(".{}", name.replace('/', "-")))
}

/// Returns the socket's name too.
pub(crate) fn bind(device: (u32, u32)) -> io::Result<(UnixListener, String)> {
    let now = clock_gettime(ClockId::Monotonic);
    let name = format!("{}{:012}{:09}", prefix(device), now.tv_sec, now.tv_nsec);
    #[cfg(target_os = "linux")]
    if !PORTABLE {
        return Ok((plyfs_host::sys::bind_abstract(&name)?, name));
    }
    // What killed servers left.
    let old = names(device).unwrap_or_default();
    old.iter().filter(|name| has_gone(name)).for_each(|name| withdraw(name));
    Ok((UnixListener::bind(file_of(&name))?, name))
}

pub(crate) fn withdraw(name: &str) {
    if PORTABLE && let Err(error) = fs::remove_file(file_of(name)) {
        tracing::debug!("cannot remove the socket of {name}: {error}");
    }
}

/// The sockets that claim to serve `device`, newest first.
pub(crate) fn names(device: (u32, u32)) -> Result<Vec<String>> {
    let mut names: Vec<_> = if PORTABLE {
        let files = fs::read_dir(FOLDER).with_context(|| format!("cannot list {FOLDER}"))?;
        let name = |file: fs::DirEntry| {
            Some(file.file_name().to_str()?.strip_prefix('.')?.replace('-', "/"))
        };
        let names = files.filter_map(|file| file.map(name).transpose());
        names.collect::<io::Result<_>>().with_context(|| format!("cannot list {FOLDER}"))?
    } else {
        let table = fs::read("/proc/net/unix").context("cannot read /proc/net/unix")?;
        let table = String::from_utf8_lossy(&table);
        table.lines().filter_map(|line| Some(line.split_once(" @")?.1.to_owned())).collect()
    };
    let prefix = prefix(device);
    names.retain(|name| name.starts_with(&prefix));
    names.sort_by(|a, b| b.cmp(a));
    names.dedup();
    Ok(names)
}

pub(crate) fn connect(name: &str) -> io::Result<UnixStream> {
    #[cfg(target_os = "linux")]
    if !PORTABLE {
        return plyfs_host::sys::connect_abstract(name);
    }
    UnixStream::connect(file_of(name))
}

pub(crate) fn has_gone(name: &str) -> bool {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    connect(name).is_err_and(|error| matches!(error.kind(), ConnectionRefused | NotFound))
}
