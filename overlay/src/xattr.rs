//! Extended attributes. The overlay's own markers can be neither seen nor written through it: a
//! name of their form is stored escaped, for an overlay that is stacked on this one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use plyfs_layer_index::host::{Access, Handle, Object};
use plyfs_layer_index::{Entry, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::caller::SETGID;
use crate::copy_up::Need;
use crate::node::Node;
use crate::upper::Upper;
use crate::{Caller, NodeId, Overlay, acl};

pub(crate) const CAPABILITY: &str = "security.capability";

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

fn affects_access(name: &OsStr) -> bool {
    [acl::ACCESS, acl::DEFAULT, CAPABILITY].iter().any(|key| name == *key)
}

impl Overlay {
    /// The value of an attribute, if the file has it.
    pub fn xattr(&self, id: NodeId, name: &OsStr) -> Result<Option<Vec<u8>>> {
        self.xattr_of(&self.nodes.get(id)?, name)
    }

    /// The names of the attributes that `caller` may know of.
    pub fn xattr_names(&self, id: NodeId, caller: &Caller) -> Result<Vec<OsString>> {
        let node = self.nodes.get(id)?;
        let stored = match self.lower_only(&node) {
            Some(lower) => self.index.xattr_names(&lower)?,
            None => Object::Open(&*self.upper_handle(&node, Access::Inspect)?).xattr_names()?,
        };
        let shown = stored.iter().filter_map(|key| self.index.rules().namespace.shown_name(key));
        Ok(shown
            .filter(|name| caller.uid == 0 || !name.as_bytes().starts_with(b"trusted."))
            .collect())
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
        let node = self.nodes.get(id)?;
        let key = self.index.rules().namespace.stored_name(name);
        let flags = match mode {
            XattrMode::Set => XattrFlags::empty(),
            XattrMode::Create => XattrFlags::CREATE,
            XattrMode::Replace => XattrFlags::REPLACE,
        };
        self.change(|upper| {
            self.copy_up(upper, &node, Need::Attributes)?;
            let file = self.upper_handle(&node, Access::Inspect)?;
            let object = Object::Open(&file);
            // A copy-up of the data puts back the capability and mode that it found.
            let _copying = node.copying.lock();
            node.state().bare &= !affects_access(name);
            upper.as_owner(&[object], || Ok(object.set_xattr(&key, value, flags)?))?;
            match name == acl::ACCESS {
                true => self.follow_acl(upper, &node, &file, caller),
                false => Ok(()),
            }
        })
    }

    /// Removes an attribute.
    pub fn remove_xattr(&self, id: NodeId, name: &OsStr) -> Result<()> {
        let node = self.nodes.get(id)?;
        let key = self.index.rules().namespace.stored_name(name);
        self.change(|upper| {
            // Nothing is copied up for an attribute that is not there.
            if !node.has_upper() && self.xattr_of(&node, name)?.is_none() {
                return Err(Errno::NODATA.into());
            }
            self.copy_up(upper, &node, Need::Attributes)?;
            let file = self.upper_handle(&node, Access::Inspect)?;
            let object = Object::Open(&file);
            let _copying = node.copying.lock();
            match upper.as_owner(&[object], || Ok(object.remove_xattr(&key)?))? {
                true => Ok(()),
                false => Err(Errno::NODATA.into()),
            }
        })
    }

    /// An access ACL sets the mode too, and like `chmod` it costs a non-member the setgid bit.
    fn follow_acl(&self, upper: &Upper, node: &Node, file: &Handle, caller: &Caller) -> Result<()> {
        let shown = self.upper_metadata(upper, node, file)?;
        let mut permissions =
            shown.permissions & !0o777 | upper.metadata(file)?.permissions & 0o777;
        if permissions & SETGID != 0 && !caller.may_keep_setgid(shown.gid) {
            permissions &= !SETGID;
        }
        match permissions == shown.permissions {
            true => Ok(()),
            false => self.set_permissions(upper, node, file, permissions),
        }
    }

    pub(crate) fn xattr_of(&self, node: &Arc<Node>, name: &OsStr) -> Result<Option<Vec<u8>>> {
        if node.state().bare && affects_access(name) {
            return Ok(None);
        }
        let key = self.index.rules().namespace.stored_name(name);
        let value = match self.lower_only(node) {
            Some(lower) => self.index.xattr(&lower, &key),
            None => {
                let file = self.upper_handle(node, Access::Inspect)?;
                let object = Object::Open(&file);
                self.upper()?.as_owner(&[object], || Ok(object.xattr(&key)?))
            }
        };
        match value {
            // A filesystem without ACLs has none to enforce.
            Err(error) if error.is(Errno::NOTSUP) && affects_access(name) => Ok(None),
            other => other,
        }
    }

    /// Copies all that programs see. Returns whether there was no ACL and no capability.
    pub(crate) fn copy_xattrs(&self, source: &Entry, copy: &Handle) -> Result<bool> {
        let mut keys = self.index.xattr_names(source)?;
        keys.retain(|key| self.index.rules().namespace.shown_name(key).is_some());
        // An access ACL sets the mode, which may forbid the other attributes.
        keys.sort_by_key(|key| key == acl::ACCESS);
        for key in &keys {
            let value = match self.index.xattr(source, key) {
                // A capability of another user namespace, which means nothing in this one.
                Err(error) if error.is(Errno::OVERFLOW) && key == CAPABILITY => None,
                other => other?,
            };
            let Some(value) = value else { continue };
            let vital = affects_access(key) || key.as_bytes().starts_with(b"security.");
            match Object::Open(copy).set_xattr(key, &value, XattrFlags::empty()) {
                Err(Errno::NOTSUP) if !vital => {
                    tracing::warn!("the upper layer cannot hold {key:?} of {:?}", source.path())
                }
                // Without privilege it cannot be set, and any write would clear it.
                Err(Errno::PERM) if key == CAPABILITY => {
                    tracing::warn!("the copy of {:?} loses its capabilities", source.path())
                }
                other => other?,
            }
        }
        Ok(!keys.iter().any(|key| affects_access(key)))
    }
}
