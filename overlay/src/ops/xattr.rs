//! Extended attributes. The overlay's own markers can be neither seen nor written through it: a
//! name of their form is stored escaped, for an overlay that is stacked on this one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::SeqCst;

use plyfs_host::{Access, Handle, NO_XATTR, Object};
use plyfs_layer_index::Result;
use rustix::fs::XattrFlags;

use crate::copy_up::{Need, Writer};
use crate::inode::{Node, NodeId};
use crate::overlay::Overlay;
use crate::posix::{CAPABILITY, Caller, SETGID, acl, affects_access};

/// Whether an attribute that is being set may exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XattrMode {
    /// It may or may not.
    Set,
    /// It must not.
    Create,
    /// It must.
    Replace,
}

impl Overlay {
    /// The value of an attribute, if the file has it.
    pub fn xattr(&self, id: NodeId, name: &OsStr) -> Result<Option<Vec<u8>>> {
        let (_request, node) = self.start_read(id)?;
        // Linux asks this before it first writes to a file through its cache.
        if name == CAPABILITY {
            node.data_is_out.store(true, SeqCst);
        }
        self.tree.require_xattr_support(name)?;
        let Some(mut value) = self.tree.xattr_of(&node, name)? else { return Ok(None) };
        // The real file under a stored mode may give its owner more.
        let has_other_mode =
            self.tree.index.rules().stat_override.is_some() || self.tree.policy.user.is_some();
        if name == acl::ACCESS && has_other_mode {
            acl::set_owner_entry(&mut value, self.tree.metadata_of(&node)?.permissions);
        }
        Ok(Some(self.tree.policy.ids.shown_xattr(name, self.tree.nameable_xattr(name, value))))
    }

    /// Whether the file has a capability, which a write takes away.
    pub fn has_capability(&self, id: NodeId) -> Result<bool> {
        let (_request, node) = self.start_read(id)?;
        Ok(self.tree.xattr_of(&node, CAPABILITY.as_ref())?.is_some())
    }

    /// The names of the attributes that `caller` may know of.
    pub fn xattr_names(&self, id: NodeId, caller: &Caller) -> Result<Vec<OsString>> {
        let (_request, node) = self.start_read(id)?;
        let stored = match self.tree.lower_only(&node) {
            Some(lower) => self.tree.lower_xattr_names(&lower)?,
            None => {
                Object::Open(&*self.tree.upper_handle(&node, Access::Inspect)?).xattr_names()?
            }
        };
        let shown = stored.iter().filter_map(|key| self.tree.index.rules().shown_name(key));
        let may_know =
            |name: &OsString| caller.uid == 0 || !name.as_bytes().starts_with(b"trusted.");
        let mut names = Vec::new();
        for name in
            shown.filter(|name| may_know(name) && self.tree.require_xattr_support(name).is_ok())
        {
            // It may be stored both as it is and overridden.
            if !names.contains(&name) {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Sets an attribute.
    pub fn set_xattr(
        &self,
        id: NodeId,
        name: &OsStr,
        value: &[u8],
        mode: XattrMode,
        caller: &Caller,
    ) -> Result<()> {
        let (_request, node) = self.start_write(id)?;
        self.tree.require_xattr_support(name)?;
        let key = self.tree.index.rules().stored_name(name);
        self.tree.permit_xattr_change(&node, name)?;
        let value = self.tree.policy.ids.stored_xattr(name, value.into());
        let value = &self.tree.whole_xattr(&node, name, value)?;
        let flags = match mode {
            XattrMode::Set => XattrFlags::empty(),
            XattrMode::Create => XattrFlags::CREATE,
            XattrMode::Replace => XattrFlags::REPLACE,
        };
        self.change(|writer| {
            writer.copy_up(&node, Need::Attributes)?;
            let file = self.tree.upper_handle(&node, Access::Inspect)?;
            let object = Object::Open(&file);
            // A copy-up of the data puts back the capability and mode that it found.
            let _copying = node.copying.lock();
            node.edit_upper_file(|file| file.bare &= !affects_access(name));
            writer.upper.as_owner(&[object], || Ok(object.set_xattr(&key, value, flags)?))?;
            match name == acl::ACCESS {
                true => writer.follow_acl(&node, &file, caller),
                false => Ok(()),
            }
        })
    }

    /// Removes an attribute.
    pub fn remove_xattr(&self, id: NodeId, name: &OsStr) -> Result<()> {
        let (_request, node) = self.start_write(id)?;
        self.tree.require_xattr_support(name)?;
        self.tree.permit_xattr_change(&node, name)?;
        self.change(|writer| {
            // Nothing is copied up for an attribute that is not there.
            if !node.has_upper() && self.tree.xattr_of(&node, name)?.is_none() {
                return Err(NO_XATTR.into());
            }
            writer.copy_up(&node, Need::Attributes)?;
            let file = self.tree.upper_handle(&node, Access::Inspect)?;
            let object = Object::Open(&file);
            let _copying = node.copying.lock();
            let mut removed = false;
            for (nth, key) in self.tree.index.rules().stored_names(name).enumerate() {
                // Removing a privileged name is refused even where there is none.
                if nth == 0 || object.xattr_names()?.contains(&key) {
                    removed |=
                        writer.upper.as_owner(&[object], || Ok(object.remove_xattr(&key)?))?;
                }
            }
            if removed { Ok(()) } else { Err(NO_XATTR.into()) }
        })
    }
}

impl Writer<'_> {
    /// An access ACL sets the mode too, and like `chmod` it costs a non-member the setgid bit.
    fn follow_acl(&self, node: &Node, file: &Handle, caller: &Caller) -> Result<()> {
        let shown = self.upper.node_metadata(node, file)?;
        let mut permissions =
            shown.permissions & !0o777 | self.upper.metadata(file)?.permissions & 0o777;
        if permissions & SETGID != 0
            && !caller.may_keep_setgid(self.tree.group_for_caller(shown.gid))
        {
            permissions &= !SETGID;
        }
        match permissions == shown.permissions && self.tree.index.rules().stat_override.is_none() {
            true => Ok(()),
            false => self.upper.change_mode(node, file, permissions),
        }
    }
}
