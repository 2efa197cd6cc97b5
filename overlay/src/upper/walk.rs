//! Visiting every file of a layer, at any depth and with a handful of descriptors.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use plyfs_host::{Access, At, Handle, Object};
use plyfs_layer_index::{Metadata, Result};
use rustix::io::Errno;

use super::Upper;
use crate::work::OwnerAccess;

/// A walk, by what it does about a mode that is in its way.
#[derive(Clone, Copy)]
pub(super) struct Walk<'a> {
    /// Without it, the walk changes nothing and fails instead.
    pub(super) access: Option<&'a OwnerAccess>,
    /// What an error says could not be done.
    pub(super) verb: &'static str,
}

/// A folder on the way to the one that is being visited.
#[derive(Default)]
struct Level {
    name: OsString,
    dir: Option<Rc<Handle>>,
    /// Those still to be visited.
    subfolders: Vec<OsString>,
}

/// Visits a layer as `Walk::run` does, and changes nothing in it.
#[doc(hidden)]
pub fn visit_layer(
    root: &Handle,
    visit: impl FnMut(At<'_>, &Path, &Metadata) -> Result<()>,
) -> Result<()> {
    Walk { access: None, verb: "read" }.run(root, visit)
}

impl Upper {
    /// Visits this layer as [`Walk::run`] does, whatever the modes of its folders.
    pub(crate) fn walk(
        &self,
        verb: &'static str,
        visit: impl FnMut(At<'_>, &Path, &Metadata) -> Result<()>,
    ) -> Result<()> {
        Walk { access: Some(&self.access), verb }.run(&self.root, visit)
    }
}

impl Walk<'_> {
    /// Calls `visit` with the place, path and attributes of each entry below `root`, parents first.
    /// One that goes away meanwhile is skipped.
    pub(super) fn run(
        self,
        root: &Handle,
        mut visit: impl FnMut(At<'_>, &Path, &Metadata) -> Result<()>,
    ) -> Result<()> {
        let (mut levels, mut path) = (vec![Level::default()], PathBuf::new());
        while !levels.is_empty() {
            let visited = self.visit_entries(root, &mut levels, &mut path, &mut visit);
            unless_gone(visited).map_err(|error| {
                let folder = Path::new(".").join(&path);
                error.during(format_args!("cannot {} {folder:?}", self.verb))
            })?;
            while let Some(level) = levels.last_mut() {
                if let Some(name) = level.subfolders.pop() {
                    path.push(&name);
                    levels.push(Level { name, ..Level::default() });
                    break;
                }
                levels.pop();
                path.pop();
            }
        }
        Ok(())
    }

    /// Visits the last of `levels`, which is at `path`.
    fn visit_entries(
        self,
        root: &Handle,
        levels: &mut [Level],
        path: &mut PathBuf,
        visit: &mut impl FnMut(At<'_>, &Path, &Metadata) -> Result<()>,
    ) -> Result<()> {
        let dir = self.open_last(root, levels)?;
        for name in self.within(&dir, || dir.names())? {
            let Some(real) = self.within(&dir, || dir.metadata_of(&name))? else { continue };
            path.push(&name);
            let visited = visit((&dir, &name), path, &real);
            path.pop();
            unless_gone(visited)?;
            levels[levels.len() - 1].subfolders.extend(real.is_dir().then_some(name));
        }
        Ok(())
    }

    /// Opens it from its nearest open ancestor. Those stay open at distances that double, so both
    /// the descriptors and the steps for each folder grow with the logarithm of the depth.
    fn open_last(self, root: &Handle, levels: &mut [Level]) -> Result<Rc<Handle>> {
        let open = levels.iter().enumerate().rev().find_map(|(at, it)| Some((at, it.dir.clone()?)));
        let (start, mut dir) = match open {
            Some(open) => open,
            None => (0, levels[0].dir.insert(root.reopen(Access::Inspect)?.into()).clone()),
        };
        for depth in start + 1..levels.len() {
            dir = self.within(&dir, || dir.open_dir(&levels[depth].name))?.into();
            levels[depth].dir = Some(dir.clone());
            // The one whose distance has just become twice the largest power of two in its depth.
            if let Some(far) = depth.checked_sub(2 << depth.trailing_zeros()) {
                levels[far].dir = None;
            }
        }
        Ok(dir)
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
