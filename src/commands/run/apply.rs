//! `--apply`: making a successful command's changes real.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use plyfs_overlay::{ChangeSet, Config, Overlay, Timestamp};
use rustix::time::clock_gettime;

use super::scratch::Scratch;
use crate::output::inert;
use crate::workspace::Listing;

/// A time that is before the change time of every later change, and after that of every earlier one.
pub(super) fn starting_time() -> Timestamp {
    let start = Timestamp::now();
    // Files get their times from a clock that lags by up to a tick.
    let lags = || {
        let coarse = clock_gettime(crate::sys::FILE_CLOCK);
        (coarse.tv_sec, coarse.tv_nsec) <= (start.seconds, start.nanoseconds.into())
    };
    while lags() && Timestamp::now() >= start {
        std::thread::sleep(Duration::from_millis(1));
    }
    start
}

/// If it fails, the changes are kept, also those in `scratch`, and the error says where.
pub(super) fn apply(
    config: &Config,
    start: Timestamp,
    scratch: Option<&mut Scratch>,
) -> Result<Listing> {
    attempt(config, start).or_else(|error| {
        let upper = match scratch {
            Some(scratch) => (scratch.keep_upper(config))
                .with_context(|| format!("{error:#}\nand the changes cannot be kept"))?,
            None => config.upper.clone().unwrap_or_default(),
        };
        Err(anyhow!(
            "{error:#}\nthe changes are kept in {0}; `plyfs diff` shows them and `plyfs apply` \
             applies them, given --lower {1} --upper {0}",
            inert(upper),
            inert(&config.lowers[0])
        ))
    })
}

fn attempt(config: &Config, start: Timestamp) -> Result<Listing> {
    // First, since it fails while a process that the command left behind can still write.
    let overlay = Overlay::open(config).context("applied nothing")?;
    let conflicts = ChangeSet::open(config)?.conflicts(start)?;
    let names: String = conflicts.iter().map(|path| format!("\n  {}", inert(path))).collect();
    ensure!(names.is_empty(), "applied nothing, since these changed while the command ran:{names}");
    rustix::process::umask(rustix::fs::Mode::empty());
    Ok(overlay.apply().context("cannot apply all the changes")?.into())
}
