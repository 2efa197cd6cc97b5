//! Folding the upper layer into the topmost lower one.
//!
//! The lower layer changes only under names that the upper one covers, and an upper entry goes only
//! once the lower layer says the same and is on the disk. So the merged view is the same at every
//! step, and a second run finishes what a first one left.

mod attributes;
mod detach;
mod fold;
mod spelling;
mod transfer;

use std::collections::HashSet;

use plyfs_layer_index::{Error, Result};
use rustix::io::Errno;

use self::fold::Fold;
use crate::refresh::{Cause, News};
use crate::upper::Upper;
use crate::{Change, Overlay, Step};

/// The errno of a refusal, whose cause says it all.
pub(crate) const REFUSED: Errno = Errno::CANCELED;

pub(crate) fn is_temporary(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".plyfs-apply")
}

impl Overlay {
    /// Moves the changes into the topmost lower folder, empties the upper layer, and returns what
    /// they were. Lower files are replaced, never written, since they may be links into a cache.
    /// All requests wait meanwhile, and the files that the client holds stay valid.
    pub fn apply(&self) -> Result<Vec<Change>> {
        self.with_requests_held(|news| self.change(|upper| self.fold_upper(upper, news)))
    }

    fn fold_upper(&self, upper: &Upper, news: &mut News) -> Result<Vec<Change>> {
        let no_folder =
            "there is no lower folder to apply to, and an image cannot change; use commit";
        let target =
            self.apply_target.as_ref().ok_or_else(|| Error::because(Errno::INVAL, no_folder))?;
        let changes = self.changes_unheld()?.list()?;
        self.detach_upper(upper)?;
        self.hold_upper_files(news)?;
        let steps = self.changes_unheld()?.steps(None)?.into_iter();
        let changed: HashSet<_> = steps
            .filter_map(|step| if let Step::Put(path, ..) = step { Some(path) } else { None })
            .collect();
        let fold = Fold::new(upper, self.index.restacked(None, 0)?, target, changed);
        fold.check_names()?;
        let folded = fold.run();
        // Also after a failure, since some files have moved.
        folded.and(self.rebind(Cause::Applied, news))?;
        Ok(changes)
    }
}
