//! Entries that an apply makes in the lower folder and removes again.
//!
//! An upper whiteout hides each, and has the next run delete it after a crash.

use std::ffi::{OsStr, OsString};

use plyfs_host::{At, Handle};
use plyfs_layer_index::Result;
use rustix::io::Errno;

use crate::records::unless_full;
use crate::upper::{Upper, temporary_name};

/// A name that nobody else has, with a whiteout over it in `from`, which the caller syncs.
pub(super) fn hidden_name(upper: &Upper, from: &Handle) -> Result<OsString> {
    let name = temporary_name();
    // Applying is the way out of a full upper.
    unless_full(upper.expect_whiteout(from).and_then(|()| upper.add_whiteout((from, &name))))?;
    Ok(name)
}

/// Deletes the entry `name` of the lower directory `to`, and then its whiteout in `from`.
pub(super) fn retire(upper: &Upper, (from, to): (&Handle, &Handle), name: &OsStr) -> Result<()> {
    clear((to, name))?;
    match upper.remove((from, name), plyfs_layer_index::FileKind::File) {
        Err(error) if error.is(Errno::NOENT) => Ok(()),
        other => other,
    }
}

/// The mode that lets this user change the entries of their own directory, if it lacks that.
pub(super) fn opened_mode(dir: &plyfs_layer_index::Metadata) -> Option<u32> {
    let is_own = dir.uid == rustix::process::geteuid().as_raw();
    (dir.permissions & 0o700 != 0o700 && is_own).then_some(dir.permissions | 0o700)
}

/// Deletes what is under a name, with all that it holds.
pub(super) fn clear((dir, name): At<'_>) -> Result<()> {
    let mut open: Vec<(Handle, OsString, Vec<OsString>)> = Vec::new();
    let mut next = Some(name.to_owned());
    loop {
        let parent = open.last().map_or(dir, |(dir, ..)| dir);
        if let Some(name) = next.take() {
            match parent.metadata_of(&name)? {
                Some(_) if parent.is_mount_root(&name)? => return Err(Errno::BUSY.into()),
                Some(found) if found.is_dir() => {
                    let below = parent.open_dir(&name)?;
                    opened_mode(&found).map_or(Ok(()), |mode| below.set_permissions(mode))?;
                    let names = below.names()?;
                    open.push((below, name, names));
                }
                Some(_) => parent.unlink(&name)?,
                None => {}
            }
        }
        let Some((_, name, names)) = open.last_mut() else { return Ok(()) };
        next = names.pop();
        if next.is_none() {
            let name = std::mem::take(name);
            open.pop();
            open.last().map_or(dir, |(dir, ..)| dir).remove_dir(&name)?;
        }
    }
}
