//! Extended attributes. The overlay's own markers can be neither seen nor written through it: a
//! name of their form is stored escaped, for an overlay that is stacked on this one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use plyfs_layer_index::host::{Access, Handle, NO_XATTR, Object};
use plyfs_layer_index::{Entry, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::copy_up::Need;
use crate::inode::{Node, NodeId};
use crate::overlay::Overlay;
use crate::posix::{CAPABILITY, Caller, SETGID, acl, affects_access};
use crate::upper::Upper;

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
        self.require_xattr_support(name)?;
        let _admitted = self.gate.admit();
        let node = self.nodes.get(id)?;
        let Some(mut value) = self.xattr_of(&node, name)? else { return Ok(None) };
        // The real file under a stored mode may give its owner more.
        let has_other_mode =
            self.index.rules().stat_override.is_some() || self.policy.user.is_some();
        if name == acl::ACCESS && has_other_mode {
            acl::set_owner_entry(&mut value, self.metadata_of(&node)?.permissions);
        }
        Ok(Some(self.policy.ids.shown_xattr(name, self.nameable_xattr(name, value))))
    }

    fn require_xattr_support(&self, name: &OsStr) -> Result<()> {
        match self.policy.no_xattrs || self.policy.no_acl && acl::is_acl(name) {
            true => Err(Errno::NOTSUP.into()),
            false => Ok(()),
        }
    }

    /// The names of the attributes that `caller` may know of.
    pub fn xattr_names(&self, id: NodeId, caller: &Caller) -> Result<Vec<OsString>> {
        let _admitted = self.gate.admit();
        let node = self.nodes.get(id)?;
        let stored = match self.lower_only(&node) {
            Some(lower) => self.lower_xattr_names(&lower)?,
            None => Object::Open(&*self.upper_handle(&node, Access::Inspect)?).xattr_names()?,
        };
        let shown = stored.iter().filter_map(|key| self.index.rules().shown_name(key));
        let may_know =
            |name: &OsString| caller.uid == 0 || !name.as_bytes().starts_with(b"trusted.");
        let mut names = Vec::new();
        for name in shown.filter(|name| may_know(name) && self.require_xattr_support(name).is_ok())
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
        let _admitted = self.gate.admit_change();
        let node = self.nodes.get(id)?;
        self.require_xattr_support(name)?;
        let key = self.index.rules().stored_name(name);
        self.permit_xattr_change(&node, name)?;
        let value = self.policy.ids.stored_xattr(name, value.into());
        let value = &self.whole_xattr(&node, name, value)?;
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
        let _admitted = self.gate.admit_change();
        let node = self.nodes.get(id)?;
        self.require_xattr_support(name)?;
        self.permit_xattr_change(&node, name)?;
        self.change(|upper| {
            // Nothing is copied up for an attribute that is not there.
            if !node.has_upper() && self.xattr_of(&node, name)?.is_none() {
                return Err(NO_XATTR.into());
            }
            self.copy_up(upper, &node, Need::Attributes)?;
            let file = self.upper_handle(&node, Access::Inspect)?;
            let object = Object::Open(&file);
            let _copying = node.copying.lock();
            let mut removed = false;
            for (nth, key) in self.index.rules().stored_names(name).enumerate() {
                // Removing a privileged name is refused even where there is none.
                if nth == 0 || object.xattr_names()?.contains(&key) {
                    removed |= upper.as_owner(&[object], || Ok(object.remove_xattr(&key)?))?;
                }
            }
            if removed { Ok(()) } else { Err(NO_XATTR.into()) }
        })
    }

    /// An access ACL sets the mode too, and like `chmod` it costs a non-member the setgid bit.
    fn follow_acl(&self, upper: &Upper, node: &Node, file: &Handle, caller: &Caller) -> Result<()> {
        let shown = self.upper_metadata(upper, node, file)?;
        let mut permissions =
            shown.permissions & !0o777 | upper.metadata(file)?.permissions & 0o777;
        if permissions & SETGID != 0 && !caller.may_keep_setgid(self.group_for_caller(shown.gid)) {
            permissions &= !SETGID;
        }
        match permissions == shown.permissions && self.index.rules().stat_override.is_none() {
            true => Ok(()),
            false => self.set_permissions(upper, node, file, permissions),
        }
    }

    pub(crate) fn xattr_of(&self, node: &Arc<Node>, name: &OsStr) -> Result<Option<Vec<u8>>> {
        if node.state().bare && affects_access(name) || self.require_xattr_support(name).is_err() {
            return Ok(None);
        }
        let mut values =
            self.index.rules().stored_names(name).map(|key| self.stored_xattr(node, &key));
        values.find_map(Result::transpose).transpose()
    }

    fn stored_xattr(&self, node: &Arc<Node>, key: &OsStr) -> Result<Option<Vec<u8>>> {
        let value = match self.lower_only(node) {
            Some(lower) if lower.is_bare() && affects_access(key) => Ok(None),
            Some(lower) => self.index.xattr(&lower, key),
            None => {
                let file = self.upper_handle(node, Access::Inspect)?;
                let object = Object::Open(&file);
                self.upper()?.as_owner(&[object], || Ok(object.xattr(key)?))
            }
        };
        match value {
            // A filesystem without ACLs has none to enforce.
            Err(error) if error.is(Errno::NOTSUP) && affects_access(key) => Ok(None),
            other => other,
        }
    }

    /// The stored names, which may leave out those that programs do not see.
    fn lower_xattr_names(&self, lower: &Entry) -> Result<Vec<OsString>> {
        if lower.is_bare() { Ok(Vec::new()) } else { self.index.xattr_names(lower) }
    }

    /// Copies all that programs see. Returns whether there was no ACL and no capability.
    pub(crate) fn copy_xattrs(&self, source: &Entry, copy: &Handle) -> Result<bool> {
        let (rules, mut keys) = (self.index.rules(), self.lower_xattr_names(source)?);
        keys.retain(|key| rules.shown_name(key).is_some());
        let shown = |key: &OsStr| rules.shown_name(key).unwrap_or_default();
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
            match Object::Open(copy).set_xattr(
                &rules.stored_name(&shown(key)),
                &value,
                XattrFlags::empty(),
            ) {
                // NFS shows one for each file, made from its mode.
                Err(Errno::NOTSUP) if key == "system.nfs4_acl" => {}
                Err(Errno::NOTSUP) if !vital => {
                    tracing::warn!("the upper layer cannot hold {key:?} of {:?}", source.path()?)
                }
                // Without privilege it cannot be set, and any write would clear it.
                Err(Errno::PERM) if key == CAPABILITY => {
                    tracing::warn!("the copy of {:?} loses its capabilities", source.path()?)
                }
                other => other?,
            }
        }
        Ok(!keys.iter().any(|key| affects_access(&shown(key))))
    }
}
