//! What an upper layer changes: the tree with it, compared with the tree without it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use plyfs_layer_index::{Entry, FileKind, Index, Metadata, Result};

use crate::Config;
use crate::open::rules_for;

const DESCRIPTORS: usize = 128;

/// One entry that the upper layer changes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// Where it is, relative to the root.
    pub path: PathBuf,
    /// Whether it is a directory or, if deleted, was one.
    pub is_dir: bool,
    /// What happened to it.
    pub kind: ChangeKind,
}

/// What happened to an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// The lower layers have no such name.
    Added,
    /// Its type or contents differ.
    Modified,
    /// It is gone. What a deleted directory held is not listed.
    Deleted,
    /// Only its owner, mode, attributes or, unless it is a directory, modification time differ.
    Metadata,
}

struct Side<'a> {
    index: &'a Index,
    entry: Entry,
    metadata: Metadata,
}

/// The changes in the unmounted upper layer of a checked configuration, sorted by path.
pub fn changes(config: &Config) -> Result<Vec<Change>> {
    let open = |layers| Index::open(layers, rules_for(config), DESCRIPTORS);
    let (lowers, mut all) = (config.layers(), config.layers());
    all.folders.splice(..0, config.upper.clone());
    let (before, after) = (open(&lowers)?, open(&all)?);
    let mut changes = Vec::new();
    let mut pending = vec![(PathBuf::new(), Some(before.root()), after.root())];
    while let Some((path, old_dir, new_dir)) = pending.pop() {
        let mut names: BTreeSet<_> = after.names(&new_dir, 0)?.map(|(_, name)| name).collect();
        if let Some(old_dir) = &old_dir {
            names.extend(before.names(old_dir, 0)?.map(|(_, name)| name));
        }
        for name in names {
            let side = |index, dir| {
                Ok(Index::lookup(index, dir, name)?.map(|(entry, metadata)| Side {
                    index,
                    entry,
                    metadata,
                }))
            };
            let old: Option<Side<'_>> =
                old_dir.as_ref().map_or(Ok(None), |dir| side(&before, dir))?;
            let new: Result<Option<Side<'_>>> = side(&after, &new_dir);
            let (kind, shown) = match (&old, &new?) {
                (None, None) => continue,
                (Some(old), Some(new)) if old.is_same_file(new) => continue,
                (Some(old), None) => (Some(ChangeKind::Deleted), old.metadata),
                (old, Some(new)) => {
                    if new.metadata.is_dir() {
                        let old_dir = old
                            .as_ref()
                            .filter(|old| old.metadata.is_dir())
                            .map(|old| old.entry.clone());
                        pending.push((path.join(name), old_dir, new.entry.clone()));
                    }
                    (
                        old.as_ref().map_or(Ok(Some(ChangeKind::Added)), |old| old.compare(new))?,
                        new.metadata,
                    )
                }
            };
            changes.extend(kind.map(|kind| Change {
                path: path.join(name),
                is_dir: shown.is_dir(),
                kind,
            }));
        }
    }
    changes.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(changes)
}

impl Side<'_> {
    fn is_same_file(&self, other: &Self) -> bool {
        (self.metadata.filesystem, self.metadata.ino)
            == (other.metadata.filesystem, other.metadata.ino)
    }

    fn compare(&self, new: &Self) -> Result<Option<ChangeKind>> {
        let (a, b) = (&self.metadata, &new.metadata);
        let same_contents = a.kind == b.kind
            && match a.kind {
                FileKind::File => a.size == b.size && self.has_same_data(new)?,
                FileKind::Symlink => {
                    self.index.read_link(&self.entry)? == new.index.read_link(&new.entry)?
                }
                _ => a.rdev == b.rdev,
            };
        if !same_contents {
            return Ok(Some(ChangeKind::Modified));
        }
        let same_attributes = (a.uid, a.gid, a.permissions) == (b.uid, b.gid, b.permissions)
            && (a.is_dir() || a.mtime == b.mtime)
            && self.xattrs()? == new.xattrs()?;
        Ok((!same_attributes).then_some(ChangeKind::Metadata))
    }

    fn has_same_data(&self, other: &Self) -> Result<bool> {
        const CHUNK: usize = 1 << 16;
        let files = [self.index.open_data(&self.entry)?, other.index.open_data(&other.entry)?];
        let (mut ours, mut theirs) = (vec![0; CHUNK], vec![0; CHUNK]);
        for offset in (0..self.metadata.size).step_by(CHUNK) {
            let lengths =
                (files[0].read_at(&mut ours, offset)?, files[1].read_at(&mut theirs, offset)?);
            if ours[..lengths.0] != theirs[..lengths.1] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn xattrs(&self) -> Result<BTreeMap<OsString, Option<Vec<u8>>>> {
        let keys = self.index.xattr_names(&self.entry)?.into_iter();
        let shown = keys.filter(|key| self.index.rules().shown_name(key).is_some());
        shown.map(|key| Ok((key.clone(), self.index.xattr(&self.entry, &key)?))).collect()
    }
}
