//! `plyfs mount`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use plyfs_overlay::Config;
use plyfs_server::{Output, Place, Report, start};

use crate::args::OverlayArgs;
use crate::log;
use crate::output::{self, Format};

#[derive(Args)]
pub(crate) struct MountArgs {
    /// Stay in the foreground and log to stderr; SIGTERM unmounts
    #[arg(short, long)]
    pub foreground: bool,
    #[command(flatten)]
    pub overlay: OverlayArgs,
    #[command(flatten)]
    pub format: Format,
    /// The folder where the merged view appears
    pub mountpoint: PathBuf,
}

pub(crate) fn mount(args: &MountArgs) -> Result<()> {
    let config = args.overlay.config()?;
    let place = if args.foreground { Place::Foreground } else { Place::Background };
    start(&config, &args.overlay.backend, &args.mountpoint, place, &args.format)
}

impl Output for Format {
    fn announce(&self, report: &Report) -> Result<()> {
        output::print(*self, report, "")
    }

    fn log_file(&self, config: &Config, mountpoint: &Path) -> Option<PathBuf> {
        log::choose_file(config, mountpoint)
    }

    fn detach(&self, log_file: Option<PathBuf>, mountpoint: &Path) {
        log::detach(log_file, mountpoint);
    }

    fn fatal(error: &anyhow::Error) {
        log::fatal(error);
    }
}
