//! Giving a copy the extended attributes of its source.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use plyfs_host::{Handle, Object};
use plyfs_layer_index::{Entry, Index, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::posix::{CAPABILITY, acl, affects_access};

/// Copies those of `keys` that programs see. Returns whether there was no ACL and no capability.
pub(crate) fn copy_xattrs(
    (index, source): (&Index, &Entry),
    mut keys: Vec<OsString>,
    copy: &Handle,
) -> Result<bool> {
    let rules = index.rules();
    keys.retain(|key| rules.shown_name(key).is_some());
    let shown = |key: &OsStr| rules.shown_name(key).unwrap_or_default();
    // An access ACL sets the mode, which may forbid the other attributes.
    keys.sort_by_key(|key| key == acl::ACCESS);
    for key in &keys {
        let value = match index.xattr(source, key) {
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
