//! Removing names. A name that a lower layer has is covered by a whiteout, in one step.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_layer_index::Result;
use rustix::io::Errno;

use crate::copy_up::Need;
use crate::inode::{Node, NodeId};
use crate::overlay::Overlay;
use crate::tree::{Dir, check_name};
use crate::upper::Upper;

impl Overlay {
    /// Removes a name that is not a directory's. The file stays usable until it is forgotten.
    pub fn unlink(&self, parent: NodeId, name: &OsStr) -> Result<()> {
        self.remove(parent, name, false)
    }

    /// Removes an empty directory.
    pub fn remove_dir(&self, parent: NodeId, name: &OsStr) -> Result<()> {
        self.remove(parent, name, true)
    }

    fn remove(&self, parent: NodeId, name: &OsStr, as_dir: bool) -> Result<()> {
        check_name(name)?;
        let _admitted = self.gate.admit_change();
        let parent = self.nodes.get(parent)?;
        self.change(|upper| {
            loop {
                let node = self.child(&parent, name)?.ok_or(Errno::NOENT)?;
                self.check_may_lose_name(&parent, name, &node)?;
                self.check_removable(&node, as_dir)?;
                self.prepare_removal(upper, &node)?;
                self.copy_up(upper, &parent, Need::Attributes)?;
                let locked = self.lock([&parent, &node])?;
                if !node.is_at(&parent, name) {
                    continue;
                }
                if as_dir {
                    self.require_empty(locked.dir(&node)?)?;
                }
                return self.remove_locked(upper, locked.dir(&parent)?, name, &node);
            }
        })
    }

    /// What the client cannot know to refuse, of a removal or a rename.
    pub(crate) fn check_may_lose_name(
        &self,
        parent: &Arc<Node>,
        name: &OsStr,
        node: &Arc<Node>,
    ) -> Result<()> {
        self.permit_removal(parent, node)?;
        let lower = parent.state().visible_lower();
        match lower.map_or(Ok(false), |dir| self.index.is_mount_root(&dir, name))? {
            true => Err(Errno::BUSY.into()),
            false => Ok(()),
        }
    }

    /// Asked before anything is copied up for a removal that cannot happen.
    pub(crate) fn check_removable(&self, node: &Arc<Node>, as_dir: bool) -> Result<()> {
        match (as_dir, node.is_dir()) {
            (true, false) => Err(Errno::NOTDIR.into()),
            (false, true) => Err(Errno::ISDIR.into()),
            (true, true) => self.reading(node, |dir| self.require_empty(dir)),
            (false, false) => Ok(()),
        }
    }

    /// The other names of an indexed file must show one link less, which only a copy can hold.
    pub(crate) fn prepare_removal(&self, upper: &Upper, node: &Arc<Node>) -> Result<()> {
        match self.shares_names(node) {
            true => self.copy_up(upper, node, Need::Attributes),
            false => Ok(()),
        }
    }

    fn remove_locked(
        &self,
        upper: &Upper,
        dir: &Dir<'_>,
        name: &OsStr,
        node: &Arc<Node>,
    ) -> Result<()> {
        let at = (dir.writable()?, name);
        self.stamp_removal(node)?;
        let anchor = self.anchor_for(upper, node, at.0, name)?;
        if !node.has_upper() {
            upper.expect_whiteout(at.0)?;
            upper.add_whiteout(at)?;
        } else if self.covers_lower(dir, name) {
            upper.expect_whiteout(at.0)?;
            upper.replace(upper.work().stage_whiteout()?, at)?;
        } else {
            match upper.remove(at, node.kind) {
                // It holds whiteouts, and deleting those first would bring back what they hide.
                Err(error) if error.is(Errno::NOTEMPTY) => upper.evict(at)?,
                other => other?,
            }
        }
        dir.node.disown(name, node, anchor);
        self.retire_number(node);
        Ok(())
    }
}
