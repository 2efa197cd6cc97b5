//! The folders in the machine's upper that kernel overlays take as their uppers.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plyfs_overlay::{Bases, Config, stand_for};
use rustix::io::Errno;

use super::plan::{Part, Source};

/// Where the upper of `machine` keeps the changes to the real `path`.
pub(super) fn in_upper(machine: &Config, path: &Path) -> PathBuf {
    let upper = machine.upper.iter().flat_map(|upper| upper.components());
    upper.chain(path.components().skip(1)).collect()
}

/// Makes those that `parts` need, and leaves out each part that earlier changes have replaced.
pub(super) fn make(machine: &Config, parts: Vec<Part>) -> Result<Vec<Part>> {
    let (mut kept, mut made) = (Vec::new(), Vec::new());
    for part in parts {
        let is_shown = match part.source {
            Source::Writable(_) => make_folders(machine, &part.path, &mut made),
            Source::Bind => is_not_replaced(&in_upper(machine, &part.path)),
            Source::ReadOnly(_) | Source::Served => Ok(true),
        };
        if is_shown.with_context(|| format!("cannot prepare the upper for {:?}", part.path))? {
            kept.push(part);
        }
    }
    // Not before, since making one changes the times of its parent.
    for real in made {
        let resembles = stand_for(&in_upper(machine, &real), &real);
        resembles.with_context(|| format!("cannot prepare the upper for {real:?}"))?;
        Bases::made(machine, &real)?;
    }
    Ok(kept)
}

fn is_not_replaced(changed: &Path) -> io::Result<bool> {
    match changed.symlink_metadata() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(true)
        }
        found => Ok(found?.is_dir()),
    }
}

fn make_folders(machine: &Config, path: &Path, made: &mut Vec<PathBuf>) -> io::Result<bool> {
    let folders: Vec<_> = path.ancestors().filter(|folder| folder.parent().is_some()).collect();
    for folder in folders.into_iter().rev() {
        let stand_in = in_upper(machine, folder);
        match fs::create_dir(&stand_in) {
            Ok(()) => made.push(folder.into()),
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) if !is_not_replaced(&stand_in)? || is_opaque(machine, &stand_in)? => {
                return Ok(false);
            }
            Err(_) => {}
        }
    }
    Ok(true)
}

fn is_opaque(machine: &Config, folder: &Path) -> io::Result<bool> {
    let namespace = if machine.user_xattr { "user" } else { "trusted" };
    let mut value = [0];
    match rustix::fs::getxattr(folder, format!("{namespace}.overlay.opaque"), &mut value) {
        Err(Errno::NODATA) => Ok(false),
        read => Ok(read? == 1 && value == *b"y"),
    }
}
