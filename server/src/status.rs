//! Asking mounts for their reports.

use std::path::Path;

use anyhow::{Context, Result, bail};
use plyfs_host::{MountEntry, mount_table, terminal};
use plyfs_kernel_overlay::{SOURCE, layers_of};
use plyfs_overlay::Config;

use crate::backend::Backend;
use crate::control::Client;
use crate::mounts;
use crate::report::{Report, State};

pub fn status_of(given: &Path) -> Result<Report> {
    let (entry, backend) = mounts::find(given)?;
    describe(&entry, backend).with_context(|| format!("cannot get the status of {given:?}"))
}

/// Of every mount that plyfs made.
pub fn status_of_all() -> Result<Vec<Report>> {
    let report = |entry: &MountEntry| {
        let is_ours = |&backend: &Backend| backend == Backend::Fuse || entry.source == SOURCE;
        let backend = mounts::backend_of(entry).filter(is_ours)?;
        Some(describe(entry, backend).unwrap_or_else(|_| without_server(entry, State::Unknown)))
    };
    Ok(mount_table().context("cannot read the mount table")?.iter().filter_map(report).collect())
}

fn describe(entry: &MountEntry, backend: Backend) -> Result<Report> {
    if backend == Backend::Kernel {
        return Ok(Report::new(backend, &layers_of(entry), &entry.mountpoint));
    }
    match Client::find(entry)? {
        Some(server) => Ok(Report {
            // The mount may have been moved or bound elsewhere since.
            mountpoint: terminal::lossy(&entry.mountpoint),
            ..server.status()?
        }),
        None if mounts::is_dead(&entry.mountpoint) => Ok(without_server(entry, State::Dead)),
        None => bail!("its server cannot be reached from this network namespace"),
    }
}

fn without_server(entry: &MountEntry, state: State) -> Report {
    Report { state, ..Report::new(Backend::Fuse, &Config::default(), &entry.mountpoint) }
}
