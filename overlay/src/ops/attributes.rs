//! Reading and changing a file's owner, mode, size and times.

use std::ffi::OsString;
use std::sync::Arc;

use plyfs_host::{Access, Handle};
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{FileKind, Metadata, Result};
use rustix::io::Errno;

use crate::copy_up::{Need, Writer};
use crate::inode::{Node, NodeId, Place, Stat};
use crate::overlay::Overlay;
use crate::posix::{AttributeChange, Caller};
use crate::sys;
use crate::tree::require_file;

impl Overlay {
    /// The attributes of a file, with its inode number in the merged tree.
    pub fn metadata(&self, id: NodeId) -> Result<Metadata> {
        let (_request, node) = self.start_read(id)?;
        self.tree.check_unless_watched(&node);
        self.tree.metadata_of(&node)
    }

    /// The target of a symlink.
    pub fn read_link(&self, id: NodeId) -> Result<OsString> {
        let (_request, node) = self.start_read(id)?;
        if node.kind != FileKind::Symlink {
            return Err(Errno::INVAL.into());
        }
        let lower = node.visible_lower();
        match lower {
            Some(lower) => self.tree.index.read_link(&lower),
            None => Ok(self.tree.upper_handle(&node, Access::Inspect)?.link_target()?),
        }
    }

    /// Changes attributes and returns them all.
    pub fn set_attributes(
        &self,
        id: NodeId,
        change: &AttributeChange,
        caller: &Caller,
    ) -> Result<Metadata> {
        let (_request, node) = self.start_write(id)?;
        if change.size.is_some() {
            require_file(&node)?;
        }
        if change.permissions.is_some() && node.kind == FileKind::Symlink {
            return Err(Errno::NOTSUP.into());
        }
        let change = &self.tree.permitted_change(&node, *change)?;
        self.change(|writer| {
            writer.copy_up(&node, change.size.map_or(Need::Attributes, Need::DataUpTo))?;
            let attempt = || {
                let access = if change.size.is_some() { Access::Write } else { Access::Inspect };
                let file = self.tree.upper_handle(&node, access)?;
                // Neither a copy-up of this file's data nor one into this directory may undo new times.
                let _copying = node.copying.lock();
                let _locked = self.tree.lock([&node])?;
                writer.change_attributes(&node, &file, change, caller)
            };
            match attempt() {
                Err(error)
                    if (error.is(Errno::PERM) || error.is(Errno::INVAL))
                        && writer.upper.could_stand_in(&node) =>
                {
                    writer.replace_by_stand_in(&node)?;
                    attempt()
                }
                outcome => outcome,
            }
        })?;
        self.tree.metadata_of(&node)
    }
}

impl Writer<'_> {
    fn change_attributes(
        &self,
        node: &Node,
        file: &Handle,
        change: &AttributeChange,
        caller: &Caller,
    ) -> Result<()> {
        // First, so that a crash never leaves the bits on new data or under a new owner.
        if change.drop_privileges {
            self.drop_privileges(node, file, caller)?;
        }
        let times_only =
            AttributeChange { atime: None, mtime: None, drop_privileges: false, ..*change }
                == AttributeChange::default();
        let no_times = change.atime.is_none() && change.mtime.is_none();
        // With nothing to set, this is `chown(-1, -1)`, which moves the ctime and clears the bits.
        let keeps_owner = times_only && no_times && change.drop_privileges;
        if change.uid.is_some() || change.gid.is_some() || keeps_owner {
            let uid = change.uid.map(|uid| self.tree.policy.ids.users.stored(uid));
            let gid = change.gid.map(|gid| self.tree.policy.ids.groups.stored(gid));
            let give = |stat: &mut StoredStat| {
                (stat.uid, stat.gid) = (uid.unwrap_or(stat.uid), gid.unwrap_or(stat.gid));
            };
            self.upper.set_stat(node, file, give, || Ok(file.set_owner(uid, gid)?))?;
        }
        if let Some(permissions) = change.permissions {
            self.upper.change_mode(node, file, permissions & 0o7777)?;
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
    pub(super) fn drop_privileges(
        &self,
        node: &Node,
        file: &Handle,
        caller: &Caller,
    ) -> Result<bool> {
        let mut before = self.upper.node_metadata(node, file)?;
        before.gid = self.tree.group_for_caller(before.gid);
        let permissions = caller.without_privileges(&before);
        let changes = !node.is_dir() && permissions != before.permissions;
        if changes {
            self.upper.change_mode(node, file, permissions)?;
        }
        Ok(changes)
    }

    /// Replaces an upper symlink or special file by its stand-in. No lock may be held.
    fn replace_by_stand_in(&self, node: &Arc<Node>) -> Result<()> {
        let _copying = node.copying.lock();
        if !self.upper.could_stand_in(node) {
            return Ok(());
        }
        let old = self.tree.upper_handle(node, Access::Inspect)?;
        let Place { parent, name } = node.place().ok_or(Errno::PERM)?;
        let locked = self.tree.lock([&parent])?;
        let real = old.metadata()?;
        // Several names cannot be replaced in one step.
        if real.is_hard_linked() || !node.is_at(&parent, &name) {
            return Err(Errno::PERM.into());
        }
        let (staged, file) = self.upper.stage_stand_in_for(&old, &real)?;
        let ino = node.state().ino;
        self.tree.inodes.pin(node, ino, ino);
        let dir = locked.dir(&parent)?.writable()?;
        self.upper.keeping_times(dir, || {
            self.upper.replace(staged, (dir, &name))?;
            self.tree.cache_upper(node, file);
            node.edit_upper_file(|file| file.stat = Stat::Stored);
            Ok(())
        })
    }
}
