//! Telling the client what it has cached and must drop.

use std::ffi::OsStr;
use std::sync::atomic::Ordering::Relaxed;

use super::Tree;
use crate::inode::{Node, NodeId};

pub(super) type Observer = Box<dyn Fn(NodeId, Stale<'_>) + Send + Sync>;

/// What a client may have cached of a node, and cannot know to be out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stale<'a> {
    /// Its attributes, as those of the ancestors of a file that was copied up.
    Attributes,
    /// A directory's attributes and listing.
    Listing,
    /// A file's attributes and contents.
    Data,
    /// What a directory has, or lacks, under this name.
    Name(&'a OsStr),
    /// That a directory lacks this name.
    Absence(&'a OsStr),
}

impl Tree {
    pub(crate) fn observe(&self, observer: Observer) {
        self.observer.get_or_init(|| observer);
    }

    pub(crate) fn report(&self, node: &Node, stale: Stale<'_>) {
        let id = node.id.load(Relaxed);
        if let Some(observer) = self.observer.get().filter(|_| id != 0) {
            observer(NodeId(id), stale);
        }
    }
}
