//! Taking and dropping references to files.

use std::ffi::OsStr;

use plyfs_layer_index::Result;

use crate::inode::NodeId;
use crate::overlay::Overlay;
use crate::tree::{Found, check_name};

impl Overlay {
    /// What the directory `parent` has under `name`.
    pub fn lookup(&self, parent: NodeId, name: &OsStr) -> Result<Option<Found>> {
        check_name(name)?;
        let (_request, parent) = self.start_read(parent)?;
        self.tree.lookup_checked(&parent, name)
    }

    /// Drops `count` of the client's references to `id`. A removed file's data goes with the last.
    pub fn forget(&self, id: NodeId, count: u64) {
        self.tree.inodes.forget(id, count);
    }

    /// Drops all of the client's references, as when it has unmounted. No request may be running.
    pub fn forget_all(&self) {
        self.tree.inodes.forget_all();
    }

    /// How many nodes the client holds, with the directories above them that it has forgotten.
    pub fn nodes_held(&self) -> u64 {
        self.tree.inodes.alive() as u64
    }

    /// Counts a reference to an id that may name no node, for a client that is going to forget it.
    pub fn reserve(&self, id: NodeId) {
        self.tree.inodes.reserve(id);
    }
}
