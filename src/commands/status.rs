//! `plyfs status`.

use anyhow::{Context, Result, bail};
use plyfs_host::{MountEntry, mount_table};
use plyfs_kernel_overlay::{SOURCE, layers_of};
use plyfs_overlay::Config;

use crate::backend::Backend;
use crate::cli::StatusArgs;
use crate::control::Client;
use crate::report::{Report, State};
use crate::{mounts, output};

pub(crate) fn status(args: &StatusArgs) -> Result<()> {
    if let Some(given) = &args.mountpoint {
        let (entry, backend) = mounts::find(given)?;
        let report = describe(&entry, backend)
            .with_context(|| format!("cannot get the status of {given:?}"))?;
        return output::print(args.format, &report, &report);
    }
    let mut reports = Vec::new();
    for entry in mount_table().context("cannot read the mount table")? {
        let backend = mounts::backend_of(&entry);
        let ours = backend.filter(|&backend| backend == Backend::Fuse || entry.source == SOURCE);
        reports.extend(ours.map(|backend| {
            describe(&entry, backend).unwrap_or_else(|_| without_server(&entry, State::Unknown))
        }));
    }
    let text: Vec<_> = reports.iter().map(Report::to_string).collect();
    match text.is_empty() {
        true => output::print(args.format, &reports, "no plyfs mounts\n"),
        false => output::print(args.format, &reports, text.join("\n")),
    }
}

fn describe(entry: &MountEntry, backend: Backend) -> Result<Report> {
    if backend == Backend::Kernel {
        return Ok(Report::new(backend, &layers_of(entry), &entry.mountpoint));
    }
    match Client::find(entry)? {
        Some(server) => Ok(Report {
            // The mount may have been moved or bound elsewhere since.
            mountpoint: output::lossy(&entry.mountpoint),
            ..server.status()?
        }),
        None if mounts::is_dead(&entry.mountpoint) => Ok(without_server(entry, State::Dead)),
        None => bail!("its server cannot be reached from this network namespace"),
    }
}

fn without_server(entry: &MountEntry, state: State) -> Report {
    Report { state, ..Report::new(Backend::Fuse, &Config::default(), &entry.mountpoint) }
}
