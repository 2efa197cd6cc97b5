//! Turning an upper over `/` into a folder's own upper and its outside layer.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use plyfs_overlay::Config;

use crate::layers::Created;

pub(super) fn split(whole: &Config, config: &Config) -> Result<()> {
    let outside = config.outside().unwrap_or_default();
    let (Some(from), Some(to), Some(work)) = (&whole.upper, &outside.upper, &outside.work) else {
        bail!("there is no upper layer to keep the changes in");
    };
    Created::missing_folders(config)?.keep();
    fs::create_dir_all(work).with_context(|| format!("cannot create {work:?}"))?;
    relocate(from, to).with_context(|| format!("cannot move {from:?} to {to:?}"))
}

fn relocate(from: &Path, to: &Path) -> Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
        moved => return Ok(moved?),
    }
    let mut copy = Command::new("cp");
    copy.args(["-aT", "--preserve=xattr"]).arg(from).arg(to);
    ensure!(copy.status().context("cannot run cp")?.success(), "cp failed");
    Ok(())
}
