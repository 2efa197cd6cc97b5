//! `plyfs unmount`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use plyfs_server::{Unmounted, Unwritten};
use serde_json::json;

use crate::output::{self, Format};

#[derive(Args)]
pub(crate) struct UnmountArgs {
    /// Flush this mount's own files to disk
    #[arg(long)]
    pub sync: bool,
    #[command(flatten)]
    pub format: Format,
    /// A live or dead mount
    pub mountpoint: PathBuf,
}

pub(crate) fn unmount(args: &UnmountArgs) -> Result<()> {
    let unwritten = if args.sync { Unwritten::Sync } else { Unwritten::Leave };
    let Unmounted { mountpoint, backend, dead } =
        plyfs_server::unmount(&args.mountpoint, unwritten)?;
    let report = json!({
        "mountpoint": output::lossy(mountpoint),
        "backend": backend,
        "dead": dead,
        "synced": args.sync,
    });
    output::print(args.format, &report, "")
}
