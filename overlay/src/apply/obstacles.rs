//! Finding beforehand what would stop an apply halfway.

use std::collections::HashMap;
use std::path::Path;

use plyfs_host::{At, Handle};
use plyfs_layer_index::{Device, Error, Metadata, Result};
use rustix::fs::{Access, AtFlags, accessat};
use rustix::io::Errno;

use super::phases::Apply;
use super::refusals::refuse;
use super::sites::{Site, path_of};
use super::temporary::opened_mode;
use crate::posix::STICKY;
use crate::sys;
use crate::upper::visit_layer;

impl Apply<'_> {
    pub(super) fn check_site(&self, site: &Site, to: &Handle, path: &Path) -> Result<()> {
        if site.edits.matter() && !self.owns(&site.to) {
            let path = self.whole(path);
            return refuse(format_args!("only its owner may change {path:?}; apply as that user"));
        }
        if site.actions.is_empty() && !site.edits.matter() {
            return Ok(());
        }
        self.check_writable((to, ".".as_ref()), &site.to, path)
    }

    /// Returns the directories that go with the entry `there`, which is at `at` in `parent`.
    pub(super) fn check_removal(
        &self,
        at: At<'_>,
        (parent, there): (&Metadata, &Metadata),
        path: &Path,
    ) -> Result<Vec<(Device, u64)>> {
        let mut doomed = Vec::new();
        let mut check = |at: At<'_>, parent: &Metadata, found: &Metadata, path: &Path| {
            self.refuse_if_own(found, path)?;
            if sys::is_fixed(at.0, at.1)? {
                return refuse(format_args!(
                    "{:?} is a mountpoint or immutable, and cannot be replaced; unmount it, or undo \
                     that change",
                    self.whole(path)
                ));
            }
            if parent.permissions & STICKY != 0 && !self.owns(parent) && !self.owns(found) {
                let path = self.whole(path);
                return refuse(format_args!(
                    "only its owner may replace {path:?}; apply as that user"
                ));
            }
            doomed.extend(found.is_dir().then_some((found.filesystem, found.ino)));
            Ok(())
        };
        check(at, parent, there, path)?;
        if there.is_dir() {
            visit_layer(&at.0.open_dir(at.1)?, |at, inner, found| {
                let (parent, path) = (at.0.metadata()?, path.join(inner));
                self.check_writable((at.0, ".".as_ref()), &parent, path.parent().unwrap_or(&path))?;
                check(at, &parent, found, &path)
            })?;
        }
        Ok(doomed)
    }

    /// The view leaves out the folders that hold its changes, so it may seem to delete or make them.
    pub(super) fn refuse_if_own(&self, found: &Metadata, path: &Path) -> Result<()> {
        match self.lowers.rules().hides(found) {
            true => refuse(format_args!(
                "it would replace {:?}, which holds changes; move that folder elsewhere",
                self.whole(path)
            )),
            false => Ok(()),
        }
    }

    fn check_writable(&self, (dir, name): At<'_>, found: &Metadata, path: &Path) -> Result<()> {
        let wanted = Access::WRITE_OK | Access::EXEC_OK;
        match accessat(dir, name, wanted, AtFlags::EACCESS) {
            Err(Errno::ACCESS) if opened_mode(found).is_some() => Ok(()),
            Err(errno @ (Errno::ACCESS | Errno::PERM | Errno::ROFS)) => {
                let why = format!(
                    "applied nothing, since files are replaced and never written, which needs the \
                     right to change the folder {:?}",
                    self.whole(path)
                );
                Err(Error::because(errno, why))
            }
            // A portable handle has no descriptor for a folder that it may not read.
            Ok(()) | Err(Errno::BADF) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn owns(&self, file: &Metadata) -> bool {
        [0, file.uid].contains(&self.upper.identity().0)
    }
}

/// Bind mounts can show one real entry at two paths, and the view has a copy for each.
pub(super) fn refuse_overlaps(applies: &[Apply<'_>]) -> Result<()> {
    let mut seen = HashMap::new();
    for apply in applies {
        for (at, site) in apply.sites.iter().enumerate() {
            let dir = (site.to.filesystem, site.to.ino);
            let whole = |apply: &Apply<'_>, at| apply.whole(&path_of(&apply.sites, at));
            if !site.actions.is_empty() && applies.iter().any(|apply| apply.doomed.contains(&dir)) {
                return refuse(format_args!(
                    "{:?} was changed, and also deleted under another path; undo one of the two",
                    whole(apply, at)
                ));
            }
            for name in site.actions.iter().map(|action| &action.name) {
                if let Some((other, there)) = seen.insert((dir, name), (apply, at)) {
                    let (first, second) =
                        (whole(other, there).join(name), whole(apply, at).join(name));
                    return refuse(format_args!(
                        "{first:?} and {second:?} are one entry, and both were changed; undo one of the two"
                    ));
                }
            }
        }
    }
    Ok(())
}
