//! The descriptor that a node caches, and what keeps a file without a name within reach.

use std::sync::Arc;

use plyfs_layer_index::Entry;
use plyfs_layer_index::host::{Cached, Descriptors, Handle, PORTABLE};

use super::node::{State, Storage};
use super::places::Place;
use crate::work::Staged;

/// What keeps a file without a name within reach.
pub(crate) enum Anchor {
    /// A descriptor that stays open.
    Pinned { handle: Arc<Handle>, _share_of_budget: Arc<()> },
    /// A link in the work folder, which costs no descriptor.
    Parked(Staged),
    /// Where a lower file was until it was replaced or deleted below. Its entry keeps it open.
    Displaced(Place),
}

impl State {
    pub(crate) fn upper_handle(&self) -> Option<Arc<Handle>> {
        self.cached_of(false).or_else(|| match self.anchor.as_deref() {
            Some(Anchor::Pinned { handle, .. }) => Some(handle.clone()),
            _ => None,
        })
    }

    pub(crate) fn lower_data(&self) -> Option<Arc<Handle>> {
        self.cached_of(true)
    }

    fn cached_of(&self, lower: bool) -> Option<Arc<Handle>> {
        if self.caches_lower == lower { self.cached.get() } else { None }
    }

    pub(crate) fn cache_upper(&mut self, descriptors: &Descriptors, handle: Arc<Handle>) {
        (self.cached, self.caches_lower) = (Cached::new(descriptors, handle), false);
    }

    /// Once the upper layer has all of the file.
    pub(crate) fn leave_lower(&mut self) {
        (self.storage, self.lower) = (Storage::Upper, None);
        if self.caches_lower {
            self.cached = Cached::default();
        }
    }

    /// After the file has lost the name by which a portable handle may know it.
    pub(crate) fn forget_name(&mut self) {
        if PORTABLE && !self.caches_lower {
            self.cached = Cached::default();
        }
    }

    /// Returns the anchor from before, to be dropped outside the node's lock.
    pub(crate) fn set_anchor(&mut self, anchor: Option<Anchor>) -> Option<Box<Anchor>> {
        std::mem::replace(&mut self.anchor, anchor.map(Box::new))
    }

    pub(crate) fn parked(&self) -> Option<&Staged> {
        match self.anchor.as_deref() {
            Some(Anchor::Parked(staged)) => Some(staged),
            _ => None,
        }
    }

    /// The lower entry, reached through the descriptor that its data comes from if that is open.
    pub(crate) fn open_lower(&self) -> Option<Entry> {
        let lower = self.lower.as_ref()?;
        let open = self.lower_data().filter(|_| !lower.is_pinned());
        Some(open.map_or_else(|| lower.clone(), |file| lower.through(file, None)))
    }
}
