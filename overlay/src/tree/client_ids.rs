//! Owners and groups that the client's user namespace cannot name.
//!
//! The kernel refuses every change to a file with such an id, and gives its user the rights of
//! "others". So where the user may really do more, the file is shown as theirs, with their real
//! rights in the owner's bits. What that would allow beyond those rights is refused here. The
//! layers only ever hold the true ids.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_layer_index::{FileKind, Metadata, Result};
use rustix::io::Errno;

use super::Tree;
use crate::inode::Node;
use crate::options::User;
use crate::posix::{AttributeChange, EXECUTE, Named, READ, STICKY, WRITE, acl};

/// A file of someone else's, with an id that the client cannot name.
struct Foreign<'a> {
    user: &'a User,
    /// Its true attributes, but with what the user is granted in each class of the mode.
    file: Metadata,
    has_acl: bool,
}

impl Foreign<'_> {
    fn granted(&self) -> u32 {
        self.file.permissions & 7
    }

    fn allows(&self, wanted: u32) -> Result<()> {
        Ok(self.user.rights().access(&self.file, wanted)?)
    }
}

impl Tree {
    /// Turns the true owner, group and mode in `file` into those that the client is given.
    pub(super) fn show_ids(&self, node: &Arc<Node>, file: &mut Metadata) -> Result<()> {
        let Some(user) = self.policy.user.as_ref().filter(|user| !user.can_name_both(file)) else {
            return Ok(());
        };
        let mut is_theirs = file.uid == user.uid;
        if let Some(foreign) = self.as_foreign(node, *file)? {
            let granted = foreign.granted();
            // The kernel never caches the root's ACL, so it would ask for it on each path that a
            // stranger resolves. An owner's rights are in the mode.
            let is_machines_root = Arc::ptr_eq(node, &self.root) && node.has_stored_stat();
            is_theirs = is_machines_root
                || granted & WRITE != 0 && file.kind != FileKind::Symlink
                || foreign.has_acl && granted != file.permissions & 7
                || self.must_own_in_parent(user, node, file)?;
            if is_theirs {
                (file.uid, file.permissions) = (user.uid, file.permissions & !0o700 | granted << 6);
            }
        }
        if !user.can_name(Named::Group(file.gid)) && (is_theirs || user.groups.contains(&file.gid))
        {
            file.gid = user.gid;
        }
        Ok(())
    }

    /// Whether the user may remove `file`, or follow it only because its directory has its owner.
    fn must_own_in_parent(&self, user: &User, node: &Node, file: &Metadata) -> Result<bool> {
        let Some(parent) = node.parent() else { return Ok(false) };
        let dir = self.real_metadata(&parent)?;
        // An owner can change the mode at any time, and the kernel would not ask again.
        if dir.uid == user.uid || user.uid == 0 && user.can_name_both(&dir) {
            return Ok(true);
        }
        Ok(match dir.permissions & STICKY {
            0 => self.granted(user, &parent, &dir)?.0 & (WRITE | EXECUTE) == WRITE | EXECUTE,
            _ => file.kind == FileKind::Symlink && file.uid == dir.uid,
        })
    }

    /// What `user`, who does not own `file`, may do with it, and whether an ACL says so.
    fn granted(&self, user: &User, node: &Arc<Node>, file: &Metadata) -> Result<(u32, bool)> {
        let (group, others) = (file.permissions >> 3 & 7, file.permissions & 7);
        // The group's bits bound an ACL. What it only forbids to read, the server cannot read.
        let may_matter = group & !others != 0 || others & WRITE != 0;
        if may_matter
            && file.kind != FileKind::Symlink
            && let Some(acl) = self.xattr_of(node, acl::ACCESS.as_ref())?
        {
            return Ok((acl::granted(&acl, file.gid, user.uid, &user.groups), true));
        }
        Ok((if user.groups.contains(&file.gid) { group } else { others }, false))
    }

    fn as_foreign(&self, node: &Arc<Node>, mut file: Metadata) -> Result<Option<Foreign<'_>>> {
        let Some(user) = self.policy.user.as_ref().filter(|user| user.is_stranger_to(&file)) else {
            return Ok(None);
        };
        let (granted, has_acl) = self.granted(user, node, &file)?;
        file.permissions = (file.permissions & !0o777) | (granted * 0o111);
        Ok(Some(Foreign { user, file, has_acl }))
    }

    /// No directory may be locked.
    fn foreign(&self, node: &Arc<Node>) -> Result<Option<Foreign<'_>>> {
        // An upper file has the owner that the server could give it, unless one is stored.
        if self.policy.user.is_none() || node.has_upper() && !node.has_stored_stat() {
            return Ok(None);
        }
        self.as_foreign(node, self.real_metadata(node)?)
    }

    /// The group to compare a caller's with: their main one, for any that they are in.
    pub(crate) fn group_for_caller(&self, gid: u32) -> u32 {
        let member = self.policy.user.as_ref().filter(|user| user.groups.contains(&gid));
        member.map_or_else(|| self.policy.ids.groups.shown_owner(gid), |user| user.gid)
    }

    /// What `change` means for the true ids, if they allow it.
    pub(crate) fn permitted_change(
        &self,
        node: &Arc<Node>,
        mut change: AttributeChange,
    ) -> Result<AttributeChange> {
        if self.policy.user.is_some() && (change.uid.is_some() || change.gid.is_some()) {
            let (real, shown) = (self.real_metadata(node)?, self.metadata_of(node)?);
            change.uid.take_if(|uid| *uid == shown.uid && *uid != real.uid);
            change.gid.take_if(|gid| *gid == shown.gid && *gid != real.gid);
        }
        if let Some(Foreign { user, file, .. }) = self.foreign(node)? {
            if change.permissions.is_some() {
                user.rights().own(&file)?;
            }
            user.rights().change(&file, &mut change, false)?;
        }
        Ok(change)
    }

    /// For a file's data or a directory's entries. Only a namespace's root gets here without the right.
    pub(crate) fn permit_write(&self, node: &Arc<Node>) -> Result<()> {
        self.foreign(node)?.map_or(Ok(()), |foreign| foreign.allows(WRITE))
    }

    pub(crate) fn permit_removal(&self, parent: &Arc<Node>, node: &Arc<Node>) -> Result<()> {
        let Some(dir) = self.foreign(parent)? else { return Ok(()) };
        dir.allows(WRITE)?;
        let file = self.real_metadata(node)?;
        if dir.user.uid == 0 && dir.user.can_name_both(&file) {
            return Ok(());
        }
        Ok(dir.user.rights().remove(&dir.file, &file)?)
    }

    /// As under `fs.protected_hardlinks`.
    pub(crate) fn permit_link(&self, node: &Arc<Node>) -> Result<()> {
        match self.foreign(node)? {
            Some(file) if node.kind != FileKind::File || file.allows(READ | WRITE).is_err() => {
                Err(Errno::PERM.into())
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn permit_xattr_change(&self, node: &Arc<Node>, name: &OsStr) -> Result<()> {
        let Some(Foreign { user, file, .. }) = self.foreign(node)? else { return Ok(()) };
        let rights = user.rights();
        Ok(if acl::is_acl(name) { rights.own(&file) } else { rights.write_xattr(&file) }?)
    }

    /// An attribute without the ids that would make the kernel refuse it.
    pub(crate) fn nameable_xattr(&self, name: &OsStr, value: Vec<u8>) -> Vec<u8> {
        match self.policy.user.as_ref().filter(|_| acl::is_acl(name)) {
            Some(user) => acl::keeping(&value, |id| user.can_name(id)),
            None => value,
        }
    }

    /// The new `value` of an attribute, with the entries that the client was not shown.
    pub(crate) fn whole_xattr(
        &self,
        node: &Arc<Node>,
        name: &OsStr,
        value: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let Some(user) = self.policy.user.as_ref().filter(|_| acl::is_acl(name)) else {
            return Ok(value);
        };
        let old = self.xattr_of(node, name)?.unwrap_or_default();
        Ok(acl::adding(value, &old, |id| !user.can_name(id)))
    }
}
