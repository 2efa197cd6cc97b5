//! How an entry of the merged view differs from one of the lower layers.

use std::collections::BTreeMap;
use std::ffi::OsString;

use plyfs_host::Contents;
use plyfs_layer_index::{Entry, FileKind, Index, Result};
use rustix::io::Errno;

use super::walk::Pair;
use super::{ChangeKind, ChangeSet, Seen, is_same_file};
use crate::records::{belongs_to_place, is_same_id};

impl ChangeSet<'_> {
    /// `old` and `new` are those of `pair`.
    pub(super) fn change_of(
        &self,
        pair: &Pair,
        old: &Seen,
        new: &Seen,
    ) -> Result<Option<ChangeKind>> {
        if pair.path == pair.old_path && self.merges(&old.entry, &new.entry)? {
            return Ok(self.edits(&pair.path, old, new)?.matter().then_some(ChangeKind::Metadata));
        }
        Ok(if !self.has_same_contents(old, new)? {
            Some(ChangeKind::Modified)
        } else if !self.has_same_attributes(old, new)? {
            Some(ChangeKind::Metadata)
        } else {
            None
        })
    }

    pub(super) fn has_same_contents(&self, old: &Seen, new: &Seen) -> Result<bool> {
        let (a, b) = (&old.metadata, &new.metadata);
        match a.kind {
            _ if a.kind != b.kind => Ok(false),
            FileKind::File if a.size != b.size => Ok(false),
            FileKind::File => unless_unreadable(|| {
                has_same_data(
                    &self.before.open_data(&old.entry)?,
                    &self.after.open_data(&new.entry)?,
                    a.size,
                )
            }),
            FileKind::Symlink => {
                Ok(self.before.read_link(&old.entry)? == self.after.read_link(&new.entry)?)
            }
            _ => Ok(a.rdev == b.rdev),
        }
    }

    /// A directory's time only tells of its entries, and a root is not copied up but made.
    pub(super) fn has_same_attributes(&self, old: &Seen, new: &Seen) -> Result<bool> {
        let (a, b) = (&old.metadata, &new.metadata);
        let is_root = is_same_file(b, &self.after.metadata(&self.after.root())?);
        if !(is_root || is_same_id(a.uid, b.uid) && is_same_id(a.gid, b.gid))
            || a.permissions != b.permissions
            || !a.is_dir() && a.mtime != b.mtime
        {
            return Ok(false);
        }
        unless_unreadable(|| {
            let (mut old, new) =
                (xattrs(&self.before, &old.entry)?, xattrs(&self.after, &new.entry)?);
            old.retain(|name, _| !is_root || new.contains_key(name));
            Ok(old == new)
        })
    }
}

/// What a plain user may not read counts as changed.
fn unless_unreadable(is_same: impl FnOnce() -> Result<bool>) -> Result<bool> {
    match is_same() {
        Err(error) if error.is(Errno::ACCESS) => Ok(false),
        other => other,
    }
}

fn has_same_data(old: &Contents, new: &Contents, size: u64) -> Result<bool> {
    const CHUNK: u64 = 1 << 16;
    // A metacopy file's data is the lower file itself.
    let ((old_file, old_start, _), (new_file, new_start, _)) =
        (old.locate(0, 0)?, new.locate(0, 0)?);
    if old_start == new_start && is_same_file(&old_file.metadata()?, &new_file.metadata()?) {
        return Ok(true);
    }
    let next_data = |contents: &Contents, offset| match contents.next_data(offset) {
        Err(Errno::NXIO) => size,
        found => found.unwrap_or(offset),
    };
    let (mut ours, mut theirs) =
        (vec![0; size.min(CHUNK) as usize], vec![0; size.min(CHUNK) as usize]);
    let mut offset = 0;
    while offset < size {
        let lengths = (old.read_at(&mut ours, offset)?, new.read_at(&mut theirs, offset)?);
        if ours[..lengths.0] != theirs[..lengths.1] {
            return Ok(false);
        }
        offset += CHUNK;
        if offset < size {
            offset = offset.max(next_data(old, offset).min(next_data(new, offset)));
        }
    }
    Ok(true)
}

fn xattrs(index: &Index, entry: &Entry) -> Result<BTreeMap<OsString, Option<Vec<u8>>>> {
    let keys = index.xattr_names(entry)?.into_iter().filter(|key| !belongs_to_place(key));
    let shown = keys.filter_map(|key| Some((index.rules().shown_name(&key)?, key)));
    shown.map(|(name, key)| Ok((name, index.xattr(entry, &key)?))).collect()
}
