//! The attributes that an applied entry takes along. They are copied as they are stored.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use plyfs_layer_index::host::{Handle, Object};
use plyfs_layer_index::markers::{Markers, NLINK, OPAQUE, ORIGIN, OWNER, SOURCE};
use plyfs_layer_index::oci_markers::OPAQUE_KEYS;
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{FileKind, Metadata, Result, Rules, StatOverride};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::upper::Upper;
use crate::{acl, sys};

/// An open upper file, with its real attributes.
type Source<'a> = (&'a Handle, &'a Metadata);

/// Removes the markers that tie a file to the lower one that it was copied from.
pub(super) fn drop_history(upper: &Upper, file: &Handle) -> Result<()> {
    let (object, namespace) = (Object::Open(file), upper.rules().namespace);
    let keys = object.xattr_names()?;
    let mut present =
        [ORIGIN, NLINK, SOURCE].into_iter().filter(|marker| keys.contains(&namespace.key(marker)));
    present.try_for_each(|marker| upper.remove_marker(object, marker))
}

/// Lets an opaque upper directory merge again.
pub(super) fn make_transparent(upper: &Upper, dir: &Handle) -> Result<()> {
    let rules = upper.rules();
    let (object, own) = (Object::Open(dir), rules.namespace.key(OPAQUE));
    let is_opaque = |key: &OsString| {
        *key == own || rules.oci_whiteouts && OPAQUE_KEYS.iter().any(|other| key == other)
    };
    for key in object.xattr_names()?.into_iter().filter(is_opaque) {
        upper.as_owner(&[object], || Ok(object.remove_xattr(&key)?))?;
    }
    Ok(())
}

pub(super) fn copy_to_file(upper: &Upper, (file, real): Source<'_>, copy: &Handle) -> Result<()> {
    copy.set_owner(Some(real.uid), Some(real.gid))?;
    copy_xattrs(
        upper,
        file,
        copy,
        |key| upper.rules().shown_name(key).is_some() || holds_stat(upper.rules(), key),
        true,
    )?;
    if real.kind != FileKind::Symlink {
        copy.set_permissions(real.permissions)?;
    }
    Ok(sys::restore_times(copy, real)?)
}

/// A root is not copied up but made, so what it lacks was not removed, and its owner says nothing.
pub(super) fn copy_to_directory(
    upper: &Upper,
    (dir, real): Source<'_>,
    lower: &Handle,
    is_root: bool,
) -> Result<()> {
    let (rules, mut wanted, mut present) = (upper.rules(), *real, lower.metadata()?);
    upper.markers(Object::Open(dir), &mut wanted)?;
    Markers::read(Object::Open(lower), &mut present, rules)?;
    let same_owner = (wanted.uid, wanted.gid) == (present.uid, present.gid);
    let keeps_stat = StoredStat::of(&wanted) == StoredStat::of(&present);
    if !same_owner {
        match lower.set_owner(Some(real.uid), Some(real.gid)) {
            Err(Errno::PERM | Errno::INVAL) if is_root => {}
            other => other?,
        }
    }
    let is_copied =
        |key: &OsStr| rules.shown_name(key).is_some() || !keeps_stat && holds_stat(rules, key);
    copy_xattrs(upper, dir, lower, is_copied, !is_root)?;
    if !keeps_stat && lower.metadata()?.permissions != real.permissions {
        lower.set_permissions(real.permissions)?;
    }
    match sys::restore_times(lower, real) {
        // Only its owner may, and the time of a directory is no reason to stop.
        Err(Errno::PERM) => Ok(()),
        other => Ok(other?),
    }
}

fn holds_stat(rules: &Rules, key: &OsStr) -> bool {
    key == rules.namespace.key(OWNER) || StatOverride::ALL.iter().any(|kind| key == kind.key())
}

fn copy_xattrs(
    upper: &Upper,
    from: &Handle,
    to: &Handle,
    is_copied: impl Fn(&OsStr) -> bool,
    remove_others: bool,
) -> Result<()> {
    let (from, to) = (Object::Open(from), Object::Open(to));
    // The label belongs to the place, and the system has set it.
    let is_copied = |key: &OsString| is_copied(key) && key.as_bytes() != b"security.selinux";
    let mut keys: Vec<_> = from.xattr_names()?.into_iter().filter(is_copied).collect();
    // An access ACL sets the mode, which may forbid the other attributes.
    keys.sort_by_key(|key| key == acl::ACCESS);
    let present = to.xattr_names()?;
    for key in present.iter().filter(|key| remove_others && is_copied(key) && !keys.contains(key)) {
        to.remove_xattr(key)?;
    }
    for key in keys {
        let Some(value) = upper.as_owner(&[from], || Ok(from.xattr(&key)?))? else { continue };
        if !present.contains(&key) || to.xattr(&key)?.as_ref() != Some(&value) {
            to.set_xattr(&key, &value, XattrFlags::empty())?;
        }
    }
    Ok(())
}
