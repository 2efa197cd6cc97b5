//! Real files and folders at other places in an image.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plyfs_overlay::Config;
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::io::Errno;

use super::root::Root;
use super::stage::{Stage, Tree};
use crate::{Sandbox, Volume, Writes};

impl Sandbox<'_> {
    /// The overlays of the held volumes, with their places.
    pub(super) fn held_volumes(&self) -> impl Iterator<Item = (&Path, &Config)> {
        self.volumes.iter().filter_map(|volume| match &volume.writes {
            Writes::Held(config) => Some((volume.path.as_path(), &**config)),
            _ => None,
        })
    }

    /// Where volumes would show the real `path`.
    pub(super) fn in_volumes(&self, path: &Path) -> Vec<PathBuf> {
        let inside =
            |volume: &Volume| Some(volume.path.join(path.strip_prefix(&volume.host).ok()?));
        self.volumes.iter().filter_map(inside).collect()
    }
}

/// The volumes that need no overlay.
pub(super) fn real_trees(sandbox: &Sandbox<'_>) -> Result<Vec<(PathBuf, Tree)>> {
    let tree_of = |Volume { host, path, writes }: &Volume| {
        let tree = match writes {
            Writes::Real => Tree::of(host),
            Writes::Refused => Tree::read_only(host),
            Writes::Held(_) => return None,
        };
        Some(tree.map(|tree| (path.clone(), tree)))
    };
    sandbox.volumes.iter().filter_map(tree_of).collect()
}

pub(super) fn attach(root: &Root, stage: &mut Stage) -> Result<()> {
    stage.volumes.sort_by(|(a, _), (b, _)| a.cmp(b));
    for (path, tree) in stage.volumes.drain(..) {
        let attached = match root.attach(&path, &tree) {
            // The image has its mount points, so this one lies in another volume.
            Err(Errno::NOENT) => {
                make(root, &path, tree.is_folder()?).and_then(|()| root.attach(&path, &tree))
            }
            other => other,
        };
        attached.map_err(std::io::Error::from).with_context(|| {
            let hint = match attached {
                Err(Errno::ROFS) => ", which the read-only folder above it lacks",
                Err(Errno::NOTDIR) => ", since a file cannot cover a folder, nor a folder a file",
                _ => "",
            };
            format!("cannot mount the volume on {path:?}{hint}")
        })?;
    }
    Ok(())
}

fn make(root: &Root, path: &Path, is_folder: bool) -> rustix::io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::NOENT)?;
    let parent = match root.find(parent) {
        Err(Errno::NOENT) => make(root, parent, true).and_then(|()| root.find(parent)),
        found => found,
    }?;
    let new_file = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    match is_folder {
        true => mkdirat(parent, name, Mode::from_raw_mode(0o755)),
        false => openat(parent, name, new_file, Mode::from_raw_mode(0o644)).map(drop),
    }
}
