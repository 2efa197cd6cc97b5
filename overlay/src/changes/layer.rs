//! The changes as the steps that a layer without redirects would take.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use plyfs_layer_index::{Entry, FileKind, Metadata, Result, Timestamp};

use super::{ChangeSet, Seen};

/// The entries are those of the merged view.
#[doc(hidden)]
pub enum Step {
    Put(PathBuf, Entry, Metadata),
    Delete(PathBuf),
}

impl ChangeSet<'_> {
    /// Counts the lower folders among the changes too, which leaves only the image before them.
    #[doc(hidden)]
    pub fn with_folders(mut self) -> Result<Self> {
        let folders = self.before.folders();
        self.before = self.before.restacked(None, folders)?;
        self.top += folders;
        Ok(self)
    }

    /// Each directory comes before its entries. Times after `latest` count as that.
    #[doc(hidden)]
    pub fn steps(&self, latest: Option<Timestamp>) -> Result<Vec<Step>> {
        let (mut steps, mut entered) = (Vec::new(), HashSet::new());
        // Backwards, so that a directory knows whether something in it has changed.
        for pair in self.pairs(|_| Ok(()))?.into_iter().rev() {
            let is_needed = match (&pair.old, &pair.new) {
                (Some(old), Some(new)) if !entered.remove(&pair.path) => {
                    self.differs_at_all(old, new, latest).map_err(|error| pair.blame(error))?
                }
                _ => true,
            };
            if !is_needed {
                continue;
            }
            entered.extend(pair.path.parent().map(Path::to_owned));
            let is_socket =
                pair.new.as_ref().is_some_and(|new| new.metadata.kind == FileKind::Socket);
            steps.extend(
                pair.new.clone().map(|new| Step::Put(pair.path.clone(), new.entry, new.metadata)),
            );
            // A tar cannot hold a socket, and what that replaced must not come back.
            if pair.new.is_none() || is_socket && pair.old.is_some() {
                steps.push(Step::Delete(pair.path));
            }
        }
        steps.reverse();
        Ok(steps)
    }

    /// The cheap reasons come first, so that no data is read that need not be.
    fn differs_at_all(&self, old: &Seen, new: &Seen, latest: Option<Timestamp>) -> Result<bool> {
        let (a, b) = (&old.metadata, &new.metadata);
        let clamped = |time: Timestamp| latest.map_or(time, |latest| latest.min(time));
        Ok(a.is_hard_linked()
            || b.is_hard_linked()
            || clamped(a.mtime) != clamped(b.mtime)
            || (a.uid, a.gid) != (b.uid, b.gid)
            || !self.has_same_attributes(old, new)?
            || !self.has_same_contents(old, new)?)
    }
}
