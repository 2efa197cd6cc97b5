//! Giving an entry of a layer that is written anew the attributes of its model.

use plyfs_host::{Handle, Object};
use plyfs_layer_index::markers::OWNER;
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{Entry, FileKind, Index, Metadata, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::copy_up::copy_xattrs;
use crate::sys;

/// The mode that a file needs in a lower layer, if its own would keep its owner from reading it.
/// Only an upper file can be given a wider one for a moment.
pub(crate) fn readable_mode(file: &Metadata) -> Option<u32> {
    let needed = match file.kind {
        FileKind::File => 0o400,
        FileKind::Directory => 0o500,
        _ => return None,
    };
    (file.permissions & needed != needed).then_some(file.permissions & 0o1777 | needed)
}

/// `copy` has its data and its markers. What cannot be given is stored, as in a copy-up.
pub(crate) fn imitate(
    copy: &Handle,
    (index, model): (&Index, &Entry),
    wanted: &Metadata,
) -> Result<()> {
    let can_store =
        index.rules().stored_owners && matches!(wanted.kind, FileKind::File | FileKind::Directory);
    let present = copy.metadata()?;
    let is_given = (present.uid, present.gid) == (wanted.uid, wanted.gid)
        || match copy.set_owner(Some(wanted.uid), Some(wanted.gid)) {
            // A symlink then stays the user's, as an apply would leave it.
            Err(Errno::PERM | Errno::INVAL) if index.rules().stored_owners => false,
            given => given.map(|()| true)?,
        };
    let readable = readable_mode(wanted).filter(|_| can_store);
    let mut permissions = wanted.permissions;
    if can_store && (!is_given || readable.is_some()) {
        let (key, stat) = (index.rules().namespace.key(OWNER), StoredStat::of(wanted).to_string());
        Object::Open(copy).set_xattr(&key, stat.as_bytes(), XattrFlags::empty())?;
        permissions = readable.unwrap_or(permissions & 0o1777);
    }
    if !model.is_bare() {
        copy_xattrs((index, model), index.xattr_names(model)?, copy)?;
    }
    if wanted.kind != FileKind::Symlink {
        copy.set_permissions(permissions)?;
    }
    Ok(sys::restore_times(copy, wanted)?)
}
