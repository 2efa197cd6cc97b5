//! Reading a node's extended attributes, from whichever layer has them.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use plyfs_host::{Access, Object};
use plyfs_layer_index::{Entry, Result};
use rustix::io::Errno;

use super::Tree;
use crate::inode::Node;
use crate::posix::{acl, affects_access};

impl Tree {
    pub(crate) fn require_xattr_support(&self, name: &OsStr) -> Result<()> {
        match self.policy.no_xattrs || self.policy.no_acl && acl::is_acl(name) {
            true => Err(Errno::NOTSUP.into()),
            false => Ok(()),
        }
    }

    pub(crate) fn xattr_of(&self, node: &Arc<Node>, name: &OsStr) -> Result<Option<Vec<u8>>> {
        if node.upper_file().bare && affects_access(name)
            || self.require_xattr_support(name).is_err()
        {
            return Ok(None);
        }
        let mut values =
            self.index.rules().stored_names(name).map(|key| self.stored_xattr(node, &key));
        values.find_map(Result::transpose).transpose()
    }

    pub(crate) fn stored_xattr(&self, node: &Arc<Node>, key: &OsStr) -> Result<Option<Vec<u8>>> {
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
    pub(crate) fn lower_xattr_names(&self, lower: &Entry) -> Result<Vec<OsString>> {
        if lower.is_bare() { Ok(Vec::new()) } else { self.index.xattr_names(lower) }
    }
}
