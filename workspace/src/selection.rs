//! The paths that a user has chosen among the changes.

use std::env;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
use plyfs_overlay::Paths;
use serde::{Deserialize, Serialize};

use crate::{Listing, Text};

/// As in a listing, a path in the folder is relative to it. With none, all changes are chosen.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Selection(pub(crate) Vec<Text>);

impl Selection {
    /// As with git, a relative path starts at the current folder if that lies in `folder`. From
    /// anywhere else it starts at `folder`.
    pub fn parse(given: &[PathBuf], folder: &Path) -> Result<Self> {
        ensure!(
            given.iter().all(|path| !path.as_os_str().is_empty()),
            "a path is empty; write . for the whole folder"
        );
        let here = env::current_dir().ok().filter(|here| here.starts_with(folder));
        let place = |path: &PathBuf| {
            let mut whole = without_dots(&here.as_deref().unwrap_or(folder).join(path));
            // In the folder, the view may have a directory where the real entry is a symlink.
            if !whole.starts_with(folder) {
                whole = through_symlinks(&whole, folder);
            }
            Text::new(whole.strip_prefix(folder).unwrap_or(&whole))
        };
        Ok(Self(given.iter().map(place).collect()))
    }

    pub fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|path| if path.as_os_str().is_empty() { Path::new(".") } else { path })
    }

    /// What is chosen of a layer over `root`.
    pub(crate) fn in_layer(&self, root: &Path, folder: &Path) -> Paths {
        let inner = |path: &Text| match folder.join(&**path) {
            whole if root.starts_with(&whole) => Some(PathBuf::new()),
            whole => whole.strip_prefix(root).ok().map(Into::into),
        };
        if self.is_all() { Paths::all() } else { self.0.iter().filter_map(inner).collect() }
    }

    /// A misspelt path must not pass for one whose changes were dealt with.
    pub(crate) fn require_changes(&self, chosen: &Listing, folder: &Path) -> Result<()> {
        for (path, shown) in self.0.iter().zip(self.paths()) {
            let whole = folder.join(&**path);
            ensure!(
                chosen.paths().any(|changed| folder.join(changed).starts_with(&whole)),
                "nothing has changed at {shown:?}; `plyfs diff` lists the changes"
            );
        }
        Ok(())
    }
}

pub(crate) fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            Component::CurDir => {}
            name => plain.push(name),
        }
    }
    plain
}

/// Follows the real symlinks in `path`, as far as the folder or the last name.
fn through_symlinks(path: &Path, folder: &Path) -> PathBuf {
    let (mut real, mut names) = (PathBuf::new(), path.iter().peekable());
    while let Some(name) = names.next() {
        let is_outside = !real.starts_with(folder);
        real.push(name);
        let target = real.canonicalize().ok().filter(|_| is_outside);
        real = target.filter(|it| names.peek().is_some() || it == folder).unwrap_or(real);
    }
    real
}
