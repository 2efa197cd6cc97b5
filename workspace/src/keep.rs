//! Turning an upper over `/` into a folder's own upper and its outside layer.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use plyfs_overlay::{Bases, Config};

use crate::layers::Created;
use plyfs_host::terminal::inert;

pub(crate) fn split(whole: &Config, config: &Config) -> Result<()> {
    let outside = config.outside().unwrap_or_default();
    let (Some(from), Some(to), Some(work)) = (&whole.upper, &outside.upper, &outside.work) else {
        bail!("there is no upper layer to keep the changes in");
    };
    Created::missing_folders(config)?.keep();
    fs::create_dir_all(work).with_context(|| format!("cannot create {work:?}"))?;
    // An earlier attempt may have come this far.
    if from.try_exists()? {
        relocate(from, to).with_context(|| format!("cannot move {from:?} to {to:?}"))?;
    }
    Ok(Bases::split(whole, config)?)
}

fn relocate(from: &Path, to: &Path) -> Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
        moved => return Ok(moved?),
    }
    plyfs_host::sys::hand_on_mode_override()?;
    let mut copy = Command::new("cp");
    copy.args(["-aT", "--preserve=xattr"]).arg(from).arg(to);
    let done = copy.env("LC_ALL", "C").output().context("cannot run cp")?;
    let said = String::from_utf8_lossy(&done.stderr);
    let kind = match said.contains("Permission denied") {
        true => ErrorKind::PermissionDenied,
        false => ErrorKind::Other,
    };
    let first = inert(said.lines().next().unwrap_or("cp failed"));
    ensure!(done.status.success(), std::io::Error::new(kind, first));
    Ok(())
}
