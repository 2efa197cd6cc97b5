//! Why nothing is applied, in words.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use plyfs_host::Object;
use plyfs_layer_index::{Error, Result};

use crate::copy_up::Writer;
use crate::records::{Binding, REFUSED};

pub(super) fn refuse<T>(why: impl Display) -> Result<T> {
    Err(Error::because(REFUSED, format!("applied nothing, since {why}")))
}

impl Writer<'_> {
    /// Refuses an upper layer that was made over another folder. Returns whether that one had this
    /// one's path, and so was replaced.
    pub(super) fn check_folder(&self) -> Result<bool> {
        let ours = self.recorder.binding()?;
        let bound = self
            .upper
            .as_owner(&[Object::Open(self.upper.root())], || Binding::read(self.upper.root()))?;
        // A new top folder may collect the changes that were made over those beneath it.
        let is_beneath = |bound: &Binding| self.recorder.lowers()[1..].contains(&bound.path);
        match bound.filter(|bound| !bound.has_folder_of(&ours) && !is_beneath(bound)) {
            None => Ok(false),
            Some(bound) if bound.path == ours.path => Ok(true),
            Some(Binding { path, .. }) => refuse(format_args!(
                "the changes were made over another folder than {:?}, which was then at {path:?}; \
                 give that one as --lower",
                ours.path
            )),
        }
    }
}

pub(super) fn for_conflicts(paths: &[PathBuf], folder: &Path) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    let line = |path: &PathBuf| {
        let path = path.strip_prefix(folder).unwrap_or(path);
        let quoted = format!("{:?}", if path == Path::new("") { Path::new(".") } else { path });
        format!("\n  {}", &quoted[1..quoted.len() - 1])
    };
    refuse(format_args!(
        "these have changed in the real folder meanwhile:{}\n`plyfs apply --force` overwrites them",
        String::from_iter(paths.iter().map(line))
    ))
}
