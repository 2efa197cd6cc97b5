//! A node's attributes: those of its real file, and those that the client is shown.

use std::sync::Arc;

use plyfs_host::Access;
use plyfs_layer_index::{Entry, Metadata, Result};

use super::Tree;
use crate::inode::{Backing, Node};

impl Tree {
    /// No directory may be locked.
    pub(crate) fn metadata_of(&self, node: &Arc<Node>) -> Result<Metadata> {
        self.shown(node, self.real_metadata(node)?)
    }

    /// The attributes of the topmost real file, with any stored owner. No directory may be locked.
    pub(super) fn real_metadata(&self, node: &Arc<Node>) -> Result<Metadata> {
        match self.lower_only(node) {
            Some(lower) => self.lower_metadata(node, &lower),
            None => {
                let file = self.upper_handle(node, Access::Inspect)?;
                // A copy-up into a directory moves its times for a moment.
                let _still = node.directory().ok().map(|directory| directory.entries.read());
                self.upper()?.node_metadata(node, &file)
            }
        }
    }

    pub(crate) fn lower_only(&self, node: &Node) -> Option<Entry> {
        let state = node.state();
        match state.backing() {
            Backing::Lower { .. } if self.live.is_some() => state.open_lower(),
            Backing::Lower { entry, .. } => entry.clone(),
            _ => None,
        }
    }

    /// Turns the attributes of the topmost real file into those of the merged one.
    pub(crate) fn shown(&self, node: &Arc<Node>, mut real: Metadata) -> Result<Metadata> {
        self.show_ids(node, &mut real)?;
        let state = node.state();
        real.ino = state.ino;
        real.uid = self.policy.ids.users.shown_owner(real.uid);
        real.gid = self.policy.ids.groups.shown_owner(real.gid);
        let removed = state.places.is_empty() && !Arc::ptr_eq(node, &self.root);
        let merged = match state.backing() {
            Backing::Lower { entry, .. } => entry.as_ref().is_some_and(Entry::is_merged),
            backing => matches!(backing, Backing::Merged { .. }),
        };
        if removed && (node.is_dir() || !state.has_upper()) {
            real.nlink = 0;
        } else if node.is_dir() && (merged || self.policy.static_nlink) {
            // Counting the subdirectories would take a listing, and 1 tells programs so.
            real.nlink = 1;
        } else if state.parked().is_some() {
            real.nlink = real.nlink.saturating_sub(1);
        }
        if let Backing::Metacopy { data, .. } = state.backing() {
            let data = data.clone();
            drop(state);
            real.blocks = self.index.metadata(&data)?.blocks;
        }
        Ok(real)
    }
}
