//! The owners and attributes that files take along when they leave the host.

use std::ffi::OsString;
use std::io;

use plyfs_layer_index::{Entry, Index, Metadata, StatOverride};
use rustix::process::{getegid, geteuid};

/// The label of the machine that a file was made on, which means nothing on another.
pub(crate) const HOST_LABEL: &str = "security.selinux";

/// The extended attributes as programs see them, in a fixed order.
pub(crate) fn xattrs_of(tree: &Index, entry: &Entry) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    let (mut keys, mut xattrs) = (tree.xattr_names(entry)?, Vec::new());
    keys.sort_unstable();
    for key in keys {
        if let Some(name) = tree.rules().shown_name(&key).filter(|name| name != HOST_LABEL) {
            xattrs.extend(tree.xattr(entry, &key)?.map(|value| (name, value)));
        }
    }
    Ok(xattrs)
}

/// Where owners are stored in attributes, the user's files without one are root's, as they are to
/// a command that runs in the image. The image's own files keep theirs, even if it is the user's id.
pub(crate) fn with_image_owner(
    tree: &Index,
    entry: &Entry,
    mut metadata: Metadata,
) -> io::Result<Metadata> {
    let is_stored = |key: &OsString| StatOverride::ALL.iter().any(|kind| key == kind.key());
    if tree.rules().stat_override.is_some()
        && entry.layer() < tree.folders()
        && !tree.xattr_names(entry)?.iter().any(is_stored)
    {
        let root_if = |id, own| if id == own { 0 } else { id };
        metadata.uid = root_if(metadata.uid, geteuid().as_raw());
        metadata.gid = root_if(metadata.gid, getegid().as_raw());
    }
    Ok(metadata)
}
