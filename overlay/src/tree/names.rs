//! The names in a directory that is locked.

use std::ffi::OsString;

use plyfs_layer_index::Result;
use rustix::io::Errno;

use super::Tree;
use super::locking::Dir;
use super::lookup::Slot;

impl Tree {
    /// Whiteouts included.
    pub(crate) fn names_in_upper(&self, dir: &Dir<'_>) -> Result<Vec<OsString>> {
        dir.upper.as_ref().map_or(Ok(Vec::new()), |handle| self.upper()?.list(handle))
    }

    /// Every name that any layer has in `dir`, once. Some may be whiteouts.
    pub(crate) fn all_names(&self, dir: &Dir<'_>) -> Result<Vec<OsString>> {
        let mut names = self.names_in_upper(dir)?;
        if let Some(lower) = &dir.lower {
            names.extend(self.index.names(lower, 0)?.map(|(_, name)| name.into()));
            names.sort_unstable();
            names.dedup();
        }
        Ok(names)
    }

    pub(crate) fn require_empty(&self, dir: &Dir<'_>) -> Result<()> {
        for name in self.all_names(dir)? {
            match self.find(dir, &name) {
                Ok(Slot::Empty | Slot::Whiteout) => {}
                Err(error) if !error.is(Errno::PERM) => return Err(error),
                _ => return Err(Errno::NOTEMPTY.into()),
            }
        }
        Ok(())
    }
}
