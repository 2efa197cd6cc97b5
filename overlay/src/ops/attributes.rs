//! Reading and changing a file's owner, mode, size and times.

use std::ffi::OsString;
use std::sync::Arc;

use plyfs_layer_index::host::{Access, Handle, Object};
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{FileKind, Metadata, Result};
use rustix::io::Errno;

use crate::copy_up::Need;
use crate::inode::{Node, NodeId, Storage};
use crate::overlay::Overlay;
use crate::posix::{AttributeChange, Caller};
use crate::sys;
use crate::tree::require_file;
use crate::upper::Upper;

impl Overlay {
    /// The attributes of a file, with its inode number in the merged tree.
    pub fn metadata(&self, id: NodeId) -> Result<Metadata> {
        let _admitted = self.gate.admit();
        let node = self.nodes.get(id)?;
        self.check_unless_watched(&node);
        self.metadata_of(&node)
    }

    /// The target of a symlink.
    pub fn read_link(&self, id: NodeId) -> Result<OsString> {
        let _admitted = self.gate.admit();
        let node = self.nodes.get(id)?;
        if node.kind != FileKind::Symlink {
            return Err(Errno::INVAL.into());
        }
        let lower = node.state().visible_lower();
        match lower {
            Some(lower) => self.index.read_link(&lower),
            None => Ok(self.upper_handle(&node, Access::Inspect)?.link_target()?),
        }
    }

    /// Changes attributes and returns them all.
    pub fn set_attributes(
        &self,
        id: NodeId,
        change: &AttributeChange,
        caller: &Caller,
    ) -> Result<Metadata> {
        let _admitted = self.gate.admit_change();
        let node = self.nodes.get(id)?;
        if change.size.is_some() {
            require_file(&node)?;
        }
        if change.permissions.is_some() && node.kind == FileKind::Symlink {
            return Err(Errno::NOTSUP.into());
        }
        let change = &self.permitted_change(&node, *change)?;
        self.change(|upper| {
            self.copy_up(upper, &node, change.size.map_or(Need::Attributes, Need::DataUpTo))?;
            let attempt = || {
                let access = if change.size.is_some() { Access::Write } else { Access::Inspect };
                let file = self.upper_handle(&node, access)?;
                // Neither a copy-up of this file's data nor one into this directory may undo new times.
                let _copying = node.copying.lock();
                let _locked = self.lock([&node])?;
                self.change_attributes(upper, &node, &file, change, caller)
            };
            match attempt() {
                Err(error)
                    if (error.is(Errno::PERM) || error.is(Errno::INVAL))
                        && self.could_stand_in(&node) =>
                {
                    self.replace_by_stand_in(upper, &node)?;
                    attempt()
                }
                outcome => outcome,
            }
        })?;
        self.metadata_of(&node)
    }

    fn change_attributes(
        &self,
        upper: &Upper,
        node: &Node,
        file: &Handle,
        change: &AttributeChange,
        caller: &Caller,
    ) -> Result<()> {
        // First, so that a crash never leaves the bits on new data or under a new owner.
        if change.drop_privileges {
            self.drop_privileges(upper, node, file, caller)?;
        }
        let times_only =
            AttributeChange { atime: None, mtime: None, drop_privileges: false, ..*change }
                == AttributeChange::default();
        let no_times = change.atime.is_none() && change.mtime.is_none();
        // With nothing to set, this is `chown(-1, -1)`, which moves the ctime and clears the bits.
        let keeps_owner = times_only && no_times && change.drop_privileges;
        if change.uid.is_some() || change.gid.is_some() || keeps_owner {
            let uid = change.uid.map(|uid| self.policy.ids.users.stored(uid));
            let gid = change.gid.map(|gid| self.policy.ids.groups.stored(gid));
            let give = |stat: &mut StoredStat| {
                (stat.uid, stat.gid) = (uid.unwrap_or(stat.uid), gid.unwrap_or(stat.gid));
            };
            self.set_stat(upper, node, file, give, || Ok(file.set_owner(uid, gid)?))?;
        }
        if let Some(permissions) = change.permissions {
            self.set_permissions(upper, node, file, permissions & 0o7777)?;
        }
        if let Some(size) = change.size {
            rustix::fs::ftruncate(file, size)?;
        }
        if !no_times {
            sys::set_times(file, change.atime, change.mtime)?;
        }
        Ok(())
    }

    /// Returns whether there was a bit to clear.
    pub(crate) fn drop_privileges(
        &self,
        upper: &Upper,
        node: &Node,
        file: &Handle,
        caller: &Caller,
    ) -> Result<bool> {
        let mut before = self.upper_metadata(upper, node, file)?;
        before.gid = self.group_for_caller(before.gid);
        let permissions = caller.without_privileges(&before);
        let changes = !node.is_dir() && permissions != before.permissions;
        if changes {
            self.set_permissions(upper, node, file, permissions)?;
        }
        Ok(changes)
    }

    /// No directory may be locked.
    pub(crate) fn metadata_of(&self, node: &Arc<Node>) -> Result<Metadata> {
        self.shown(node, self.real_metadata(node)?)
    }

    /// The attributes of the topmost real file, with any stored owner. No directory may be locked.
    pub(crate) fn real_metadata(&self, node: &Arc<Node>) -> Result<Metadata> {
        match self.lower_only(node) {
            Some(lower) => self.lower_metadata(node, &lower),
            None => {
                let file = self.upper_handle(node, Access::Inspect)?;
                // A copy-up into a directory moves its times for a moment.
                let _still = node.directory().ok().map(|directory| directory.entries.read());
                self.upper_metadata(self.upper()?, node, &file)
            }
        }
    }

    pub(crate) fn lower_only(&self, node: &Node) -> Option<plyfs_layer_index::Entry> {
        let state = node.state();
        match state.storage {
            Storage::Lower if self.live.is_some() => state.open_lower(),
            Storage::Lower => state.lower.clone(),
            _ => None,
        }
    }

    pub(crate) fn upper_metadata(
        &self,
        upper: &Upper,
        node: &Node,
        file: &Handle,
    ) -> Result<Metadata> {
        let mut real = upper.metadata(file)?;
        if node.state().stored_stat {
            upper.markers(Object::Open(file), &mut real)?;
        }
        Ok(real)
    }

    /// Turns the attributes of the topmost real file into those of the merged one.
    pub(crate) fn shown(&self, node: &Arc<Node>, mut real: Metadata) -> Result<Metadata> {
        self.show_ids(node, &mut real)?;
        let state = node.state();
        real.ino = state.ino;
        real.uid = self.policy.ids.users.shown_owner(real.uid);
        real.gid = self.policy.ids.groups.shown_owner(real.gid);
        let removed = state.places.is_empty() && !Arc::ptr_eq(node, &self.root);
        let merged = state.storage == Storage::Both
            || state.visible_lower().is_some_and(|lower| lower.is_merged());
        if removed && (node.is_dir() || state.storage == Storage::Lower) {
            real.nlink = 0;
        } else if node.is_dir() && (merged || self.policy.static_nlink) {
            // Counting the subdirectories would take a listing, and 1 tells programs so.
            real.nlink = 1;
        } else if state.parked().is_some() {
            real.nlink = real.nlink.saturating_sub(1);
        }
        let data = state.lower.clone().filter(|_| !node.is_dir() && state.storage == Storage::Both);
        drop(state);
        if let Some(data) = data {
            real.blocks = self.index.metadata(&data)?.blocks;
        }
        Ok(real)
    }
}
