//! Changes to the lower layers that applying the upper one would overwrite.

use std::path::PathBuf;

use plyfs_layer_index::{Result, Timestamp};

use super::{ChangeSet, Seen};

impl ChangeSet<'_> {
    /// The paths that the upper layer replaces or deletes, and at which the lower layers have
    /// changed or lost an entry since `time`.
    pub fn conflicts(&self, time: Timestamp) -> Result<Vec<PathBuf>> {
        let mut conflicts = Vec::new();
        for pair in self.pairs(|_| Ok(()))? {
            let lost = match (&pair.old, &pair.new) {
                (Some(old), Some(new)) if old.metadata.is_dir() && new.metadata.is_dir() => false,
                (Some(old), _) => self.has_changed(old, time).map_err(|error| pair.blame(error))?,
                (None, Some(new)) => {
                    self.origin(&pair.path, new)?.is_some_and(|origin| origin == pair.path)
                }
                (None, None) => false,
            };
            conflicts.extend(lost.then_some(pair.path));
        }
        Ok(conflicts)
    }

    fn has_changed(&self, top: &Seen, time: Timestamp) -> Result<bool> {
        let mut pending = vec![top.clone()];
        while let Some(Seen { entry, metadata }) = pending.pop() {
            if metadata.ctime > time {
                return Ok(true);
            }
            if metadata.is_dir() {
                for (_, name) in self.before.names(&entry, 0)? {
                    pending.extend(self.before.lookup(&entry, name)?.map(Seen::new));
                }
            }
        }
        Ok(false)
    }
}
