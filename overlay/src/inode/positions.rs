//! What a directory remembers of its listings, so that positions in them hold.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use plyfs_layer_index::Entry;

use super::node::Node;
use crate::sys;

/// About 2 MiB of them.
const MANY_NAMES: usize = 32_768;
/// What a directory remembers of its listings.
#[derive(Default)]
pub(crate) struct Positions {
    /// The lower part that it had when it was first listed, once it has another.
    pub(crate) first_lower: Option<Box<Option<Entry>>>,
    pub(crate) further: Option<Arc<FurtherNames>>,
}

/// The names that follow the sorted ones, by position. It may be older than the directory, but not
/// older than any pass that reads it.
pub(crate) struct FurtherNames(pub(crate) Vec<(u64, OsString)>);
impl Node {
    /// Before a directory gets another lower part. A listing may be under way for as long as it lives.
    pub(crate) fn keep_positions(&self) {
        let Ok(directory) = self.directory() else { return };
        let lower = self.state().lower().cloned();
        let mut positions = directory.positions.lock();
        positions.further = None;
        if directory.was_listed.load(Relaxed) {
            positions.first_lower.get_or_insert_with(|| lower.into());
        }
    }
}

impl Drop for FurtherNames {
    /// The names can outlast all of their nodes, as in `rm -r`, so nothing else may give memory back.
    fn drop(&mut self) {
        if self.0.len() >= MANY_NAMES {
            self.0 = Vec::new();
            sys::give_memory_back();
        }
    }
}
