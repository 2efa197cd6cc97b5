//! Visiting every file of a layer, at any depth and with a handful of descriptors.

use std::path::{Path, PathBuf};

use plyfs_layer_index::host::{Access, At, Handle, Object};
use plyfs_layer_index::{Metadata, Result};
use rustix::io::Errno;

use super::owner_access::OwnerAccess;

/// A walk, by what it does about a mode that is in its way.
#[derive(Clone, Copy)]
pub(super) struct Walk<'a> {
    /// Without it, the walk changes nothing and fails instead.
    pub(super) access: Option<&'a OwnerAccess>,
    /// What an error says could not be done.
    pub(super) verb: &'static str,
}

/// Visits a layer as [`Walk::run`] does, and changes nothing in it.
pub(crate) fn visit_layer(
    root: &Handle,
    visit: impl FnMut(At<'_>, &Path, &Metadata) -> Result<()>,
) -> Result<()> {
    Walk { access: None, verb: "read" }.run(root, visit)
}

impl Walk<'_> {
    /// Calls `visit` with the place, path and attributes of each entry below `root`, parents first.
    /// One that goes away meanwhile is skipped.
    pub(super) fn run(
        self,
        root: &Handle,
        mut visit: impl FnMut(At<'_>, &Path, &Metadata) -> Result<()>,
    ) -> Result<()> {
        let mut pending = vec![PathBuf::new()];
        while let Some(folder) = pending.pop() {
            let mut visit_entries = || -> Result<()> {
                let dir = folder.iter().try_fold(root.reopen(Access::Inspect)?, |dir, name| {
                    self.within(&dir, || dir.open_dir(name))
                })?;
                for name in self.within(&dir, || dir.names())? {
                    let Some(real) = self.within(&dir, || dir.metadata_of(&name))? else {
                        continue;
                    };
                    let path = folder.join(&name);
                    unless_gone(visit((&dir, &name), &path, &real))?;
                    pending.extend(real.is_dir().then_some(path));
                }
                Ok(())
            };
            unless_gone(visit_entries()).map_err(|error| {
                let folder = Path::new(".").join(&folder);
                error.during(format_args!("cannot {} {folder:?}", self.verb))
            })?;
        }
        Ok(())
    }

    pub(super) fn within<T>(
        self,
        file: &Handle,
        mut step: impl FnMut() -> rustix::io::Result<T>,
    ) -> Result<T> {
        match self.access {
            Some(access) => access.run(&[Object::Open(file)], || Ok(step()?)),
            None => Ok(step()?),
        }
    }
}

fn unless_gone(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.is(Errno::NOENT) || error.is(Errno::XDEV) => Ok(()),
        other => other,
    }
}
