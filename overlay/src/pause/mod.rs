//! Holding the writers of an overlay, while its upper layer is sealed or a part of it is dropped.
//!
//! Reads go on, but for the moments in which nodes are bound anew. The client is told what has gone
//! stale when the pause ends, since it may need a write answered first.

mod drop_paths;
mod seal;

use parking_lot::MutexGuard;
use plyfs_layer_index::Result;

pub use self::drop_paths::Dropped;
use crate::changes::ChangeSet;
use crate::copy_up::Writer;
use crate::overlay::Overlay;
use crate::tree::{Frozen, Reports};

/// While this lives, nothing changes the merged tree but its own methods and live lowers.
pub struct Pause<'a> {
    writer: Writer<'a>,
    /// `None` only while it is being dropped.
    frozen: Option<Frozen<'a>>,
    reports: Reports,
    _turn: MutexGuard<'a, ()>,
}

impl Overlay {
    /// Waits for the changes that are under way, and holds further ones back.
    #[doc(hidden)]
    pub fn pause(&self) -> Result<Pause<'_>> {
        let (writer, _turn) = (self.writer()?, self.turn.lock());
        let frozen = Some(self.tree.freezer.freeze_writes());
        Ok(Pause { writer, frozen, reports: Reports::default(), _turn })
    }
}

impl Pause<'_> {
    /// The changes of an overlay that has no sealed layers.
    pub fn changes(&self) -> Result<ChangeSet<'static>> {
        ChangeSet::of_tree(self.writer.tree)
    }

    /// Whether the upper layer has any entry.
    pub fn has_entries(&self) -> Result<bool> {
        Ok(!self.writer.upper.list(self.writer.upper.root())?.is_empty())
    }

    /// Runs `work` with the reads held back too.
    fn alone<T>(&mut self, work: impl FnOnce(Writer<'_>, &mut Reports) -> Result<T>) -> Result<T> {
        let freezer = &self.writer.tree.freezer;
        let _no_reads = self.frozen.as_ref().map(|writes| freezer.freeze_reads(writes));
        work(self.writer, &mut self.reports).map_err(|error| self.writer.upper.explain(error))
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.frozen = None;
        self.writer.tree.report_all(std::mem::take(&mut self.reports));
    }
}
