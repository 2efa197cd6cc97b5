//! Making a new folder of an upper stand for a lower one, before anything is mounted.

use std::ffi::OsString;
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use plyfs_host::{Handle, Object};
use plyfs_layer_index::markers::{Namespace, OWNER};
use plyfs_layer_index::stored_stat::StoredStat;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

/// As [`resemble`], but an owner that cannot be given is stored, as for a copy. The user then has
/// no more rights to `folder` than to `model`.
pub fn stand_for(folder: &Path, model: &Path) -> io::Result<()> {
    resemble(folder, model)?;
    let (ours, wanted) = (Handle::open_root(folder)?, Handle::open_root(model)?.metadata()?);
    if ours.metadata()?.uid != wanted.uid {
        let (key, stat) = (Namespace::User.key(OWNER), StoredStat::of(&wanted).to_string());
        Object::Open(&ours).set_xattr(&key, stat.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

/// Gives `folder` the owner, group, ACLs, mode and times of `model`, as far as this user may.
pub fn resemble(folder: &Path, model: &Path) -> io::Result<()> {
    // Only root may give a folder away, and only to ids that its namespace maps.
    let if_allowed = |outcome: io::Result<()>| match outcome {
        Err(e) if [ErrorKind::PermissionDenied, ErrorKind::InvalidInput].contains(&e.kind()) => {
            Ok(())
        }
        other => other,
    };
    let (wanted, present) = (model.metadata()?, folder.metadata()?);
    if wanted.uid() != present.uid() {
        if_allowed(chown(folder, Some(wanted.uid()), None))?;
    }
    if wanted.gid() != present.gid() {
        if_allowed(chown(folder, None, Some(wanted.gid())))?;
    }
    let (from, to) = (Handle::open_root(model)?, Handle::open_root(folder)?);
    let (from, to) = (Object::Open(&from), Object::Open(&to));
    let (theirs, ours) = (from.xattr_names()?, to.xattr_names()?);
    for key in ["system.posix_acl_default", "system.posix_acl_access"].map(OsString::from) {
        let value = if theirs.contains(&key) { from.xattr(&key)? } else { None };
        let changed = match value {
            Some(value) => to.set_xattr(&key, &value, XattrFlags::empty()),
            None if ours.contains(&key) => to.remove_xattr(&key).map(drop),
            None => Ok(()),
        };
        if changed != Err(Errno::NOTSUP) {
            if_allowed(changed.map_err(Into::into))?;
        }
    }
    // Outside the folder's group, even a change to the same mode would clear the setgid bit.
    if folder.metadata()?.mode() != wanted.mode() | 0o700 {
        if_allowed(fs::set_permissions(folder, Permissions::from_mode(wanted.mode() | 0o700)))?;
    }
    let times = FileTimes::new().set_accessed(wanted.accessed()?).set_modified(wanted.modified()?);
    if_allowed(File::open(folder).and_then(|dir| dir.set_times(times)))
}
