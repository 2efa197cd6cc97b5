//! Removing names. A name that a lower layer has is covered by a whiteout, in one step.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_layer_index::Result;
use rustix::io::Errno;

use crate::copy_up::{Need, Writer};
use crate::inode::{Node, NodeId};
use crate::overlay::Overlay;
use crate::tree::{Dir, check_name};

#[derive(Clone, Copy)]
pub(super) enum Removal {
    Unlink,
    RemoveDir,
}

impl Removal {
    pub(super) fn of(node: &Node) -> Self {
        if node.is_dir() { Self::RemoveDir } else { Self::Unlink }
    }
}

impl Overlay {
    /// Removes a name that is not a directory's. The file stays usable until it is forgotten.
    pub fn unlink(&self, parent: NodeId, name: &OsStr) -> Result<()> {
        self.remove(parent, name, Removal::Unlink)
    }

    /// Removes an empty directory.
    pub fn remove_dir(&self, parent: NodeId, name: &OsStr) -> Result<()> {
        self.remove(parent, name, Removal::RemoveDir)
    }

    fn remove(&self, parent: NodeId, name: &OsStr, removal: Removal) -> Result<()> {
        check_name(name)?;
        let (_request, parent) = self.start_write(parent)?;
        self.change(|writer| {
            loop {
                let node = self.tree.child(&parent, name)?.ok_or(Errno::NOENT)?;
                writer.check_may_lose_name(&parent, name, &node)?;
                // With nothing to copy up first, the look under the lock is enough.
                if !(matches!(removal, Removal::RemoveDir) && node.is_dir() && parent.has_upper()) {
                    writer.check_removable(&node, removal)?;
                }
                writer.prepare_removal(&node)?;
                writer.copy_up(&parent, Need::Attributes)?;
                let locked = self.tree.lock([&parent, &node])?;
                if !node.is_at(&parent, name) {
                    continue;
                }
                if node.is_dir() {
                    self.tree.require_empty(locked.dir(&node)?)?;
                }
                return writer.remove_locked(locked.dir(&parent)?, name, &node);
            }
        })
    }
}

impl Writer<'_> {
    /// What the client cannot know to refuse, of a removal or a rename.
    pub(super) fn check_may_lose_name(
        &self,
        parent: &Arc<Node>,
        name: &OsStr,
        node: &Arc<Node>,
    ) -> Result<()> {
        self.tree.permit_removal(parent, node)?;
        let lower = parent.visible_lower();
        match lower.map_or(Ok(false), |dir| self.tree.index.is_mount_root(&dir, name))? {
            true => Err(Errno::BUSY.into()),
            false => Ok(()),
        }
    }

    /// Asked before anything is copied up for a removal that cannot happen.
    pub(super) fn check_removable(&self, node: &Arc<Node>, removal: Removal) -> Result<()> {
        match (removal, node.is_dir()) {
            (Removal::RemoveDir, false) => Err(Errno::NOTDIR.into()),
            (Removal::Unlink, true) => Err(Errno::ISDIR.into()),
            (Removal::RemoveDir, true) => {
                self.tree.reading(node, |dir| self.tree.require_empty(dir))
            }
            (Removal::Unlink, false) => Ok(()),
        }
    }

    /// The other names of an indexed file must show one link less, which only a copy can hold.
    pub(super) fn prepare_removal(&self, node: &Arc<Node>) -> Result<()> {
        match self.shares_names(node) {
            true => self.copy_up(node, Need::Attributes),
            false => Ok(()),
        }
    }

    fn remove_locked(&self, dir: &Dir<'_>, name: &OsStr, node: &Arc<Node>) -> Result<()> {
        let at = (dir.writable()?, name);
        self.recorder.stamp_removal(self.tree, node)?;
        let anchor = self.tree.anchor_for(self.upper, node, at.0, name)?;
        if !node.has_upper() {
            self.upper.expect_whiteout(at.0)?;
            self.upper.add_whiteout(at)?;
        } else if self.tree.covers_lower(dir, name) {
            self.upper.expect_whiteout(at.0)?;
            self.upper.replace(self.upper.work().stage_whiteout()?, at)?;
        } else {
            match self.upper.remove(at, node.kind) {
                // It holds whiteouts, and deleting those first would bring back what they hide.
                Err(error) if error.is(Errno::NOTEMPTY) => self.upper.evict(at)?,
                other => other?,
            }
        }
        dir.node.disown(name, node, anchor);
        self.tree.inodes.retire_number(node);
        Ok(())
    }
}
