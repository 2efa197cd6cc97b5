//! `plyfs status`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::output::{self, Format};

#[derive(Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    pub format: Format,
    /// The mount to show [default: every plyfs mount]
    pub mountpoint: Option<PathBuf>,
}

pub(crate) fn status(args: &StatusArgs) -> Result<()> {
    if let Some(given) = &args.mountpoint {
        let report = plyfs_server::status_of(given)?;
        return output::print(args.format, &report, &report);
    }
    let reports = plyfs_server::status_of_all()?;
    let text: Vec<_> = reports.iter().map(ToString::to_string).collect();
    match text.is_empty() {
        true => output::print(args.format, &reports, "no plyfs mounts\n"),
        false => output::print(args.format, &reports, text.join("\n")),
    }
}
