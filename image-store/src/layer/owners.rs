//! The owners and attributes that files take along when they leave the host.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;

use plyfs_host::Object;
use plyfs_layer_index::{Entry, Index, Metadata, StatOverride};
use rustix::process::{getegid, geteuid};

/// The label of the machine that a file was made on, which means nothing on another.
pub(crate) const HOST_LABEL: &str = "security.selinux";
const CAPABILITY: &str = "security.capability";
/// What a user namespace shows in an ACL for an id that it lacks.
const UNMAPPED: u32 = u32::MAX;

/// The extended attributes as programs see them, in a fixed order.
pub(crate) fn xattrs_of(tree: &Index, entry: &Entry) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    let (mut keys, mut xattrs) = (tree.xattr_names(entry)?, Vec::new());
    keys.sort_unstable();
    for key in keys {
        if let Some(name) = tree.rules().shown_name(&key).filter(|name| name != HOST_LABEL)
            && let Some(mut value) = tree.xattr(entry, &key)?
        {
            if name == CAPABILITY {
                value = for_image_root(value, ids_of_root(tree, entry)?);
            } else if name.as_bytes().starts_with(b"system.posix_acl_") {
                value = with_image_ids(value, ids_of_root(tree, entry)?);
            }
            xattrs.push((name, value));
        }
    }
    Ok(xattrs)
}

pub(crate) fn with_image_owner(
    tree: &Index,
    entry: &Entry,
    mut metadata: Metadata,
) -> io::Result<Metadata> {
    let (uid, gid) = ids_of_root(tree, entry)?;
    (metadata.uid, metadata.gid) = (root_if(metadata.uid, uid), root_if(metadata.gid, gid));
    Ok(metadata)
}

/// The user and the group that stand for root's in `entry`.
///
/// Where owners are stored in attributes, the user's files without one are root's, as they are to
/// a command that runs in the image. The image's own files keep theirs, even if it is the user's id.
fn ids_of_root(tree: &Index, entry: &Entry) -> io::Result<(u32, u32)> {
    let is_stored = |entry: &Entry| {
        let is_key = |key: &OsString| StatOverride::ALL.iter().any(|kind| key == kind.key());
        tree.xattr_names(entry).map(|keys| keys.iter().any(is_key))
    };
    if tree.rules().stat_override.is_none() || entry.layer() >= tree.folders() || is_stored(entry)?
    {
        return Ok((0, 0));
    }
    // Root may be reading what another user's server wrote.
    if geteuid().is_root()
        && let Some(root) = tree.root().beneath(entry.layer())
        && is_stored(&root)?
    {
        return Ok(tree.inspect(&root, |root| match root {
            Object::Open(root) => Ok(root.metadata().map(|real| (real.uid, real.gid))?),
            Object::At(..) => Ok((0, 0)),
        })?);
    }
    Ok((geteuid().as_raw(), getegid().as_raw()))
}

fn root_if(id: u32, roots: u32) -> u32 {
    if id == roots { 0 } else { id }
}

/// A capability that was set in a user namespace is of version 3, and names that one's root.
fn for_image_root(mut capability: Vec<u8>, (uid, _): (u32, u32)) -> Vec<u8> {
    const VERSION_AT: usize = 3;
    const VERSION_2_SIZE: usize = 20;
    if capability.get(VERSION_2_SIZE..) == Some(&uid.to_le_bytes()) && capability[VERSION_AT] == 3 {
        capability.truncate(VERSION_2_SIZE);
        capability[VERSION_AT] = 2;
    }
    capability
}

/// After a version come entries of a tag, rights and an id, in the order of their tags and ids.
fn with_image_ids(acl: Vec<u8>, (uid, gid): (u32, u32)) -> Vec<u8> {
    const NAMED_USER: u8 = 0x02;
    const NAMED_GROUP: u8 = 0x08;
    let Some((version, (entries, []))) =
        acl.split_at_checked(4).map(|(version, rest)| (version, rest.as_chunks::<8>()))
    else {
        return acl;
    };
    let mut translated = BTreeMap::new();
    for &[tag, _, rights, _, ref id @ ..] in entries {
        let id = match (tag, u32::from_le_bytes(*id)) {
            // One of the host's users or groups, which the image does not have.
            (NAMED_USER | NAMED_GROUP, UNMAPPED) => continue,
            (NAMED_USER, id) => root_if(id, uid),
            (NAMED_GROUP, id) => root_if(id, gid),
            (_, id) => id,
        };
        *translated.entry((tag, id)).or_insert(0) |= rights;
    }
    let entry = |((tag, id), rights): ((u8, u32), u8)| [[tag, 0, rights, 0], id.to_le_bytes()];
    version.iter().copied().chain(translated.into_iter().flat_map(entry).flatten()).collect()
}
