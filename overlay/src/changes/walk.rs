//! Finding the entries that may differ between the two trees.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use plyfs_layer_index::oci_markers::hidden_by;
use plyfs_layer_index::{Entry, Error, Index, Result};

use super::{ChangeSet, Relation, Seen, is_same_file};
use crate::upper::is_temporary;

/// What the two trees have for one entry. At least one has something.
pub(super) struct Pair {
    pub(super) path: PathBuf,
    /// Empty for a new entry, once its own entries have been found.
    pub(super) old_path: PathBuf,
    pub(super) old: Option<Seen>,
    pub(super) new: Option<Seen>,
    /// It is this entry that was renamed, not a directory above it.
    pub(super) renamed: bool,
}

impl Pair {
    /// Whether it is a temporary entry that an interrupted apply has left, and hides.
    pub(super) fn is_leftover(&self) -> bool {
        self.new.is_none() && self.path.file_name().is_some_and(is_temporary)
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        error.during(format_args!("cannot read {:?}", self.path))
    }
}

impl ChangeSet<'_> {
    /// Parents come before their entries, which are sorted. `trace` may find where a new entry was before.
    pub(super) fn pairs(&self, trace: impl FnMut(&mut Pair) -> Result<()>) -> Result<Vec<Pair>> {
        self.pairs_where(trace, |_| Ok(true))
    }

    /// Only those that `matter`. The paths of all the directories in a deep tree take much memory.
    pub(super) fn pairs_where(
        &self,
        mut trace: impl FnMut(&mut Pair) -> Result<()>,
        matter: impl Fn(&Pair) -> Result<bool>,
    ) -> Result<Vec<Pair>> {
        let (old, new, (path, old_path)) =
            (root(&self.before)?, root(&self.after)?, Default::default());
        let (mut pairs, mut pending) =
            (Vec::new(), vec![Pair { path, old_path, old, new, renamed: false }]);
        while let Some(mut pair) = pending.pop() {
            trace(&mut pair).map_err(|error| pair.blame(error))?;
            let start = pending.len();
            self.children(&pair, &mut pending).map_err(|error| pair.blame(error))?;
            pending[start..].reverse();
            if pair.old.is_none() {
                pair.old_path = PathBuf::new();
            }
            if matter(&pair).map_err(|error| pair.blame(error))? {
                pairs.push(pair);
            }
        }
        Ok(pairs)
    }

    fn children(&self, pair: &Pair, found: &mut Vec<Pair>) -> Result<()> {
        let (old_dir, new_dir) = (directory(&pair.old), directory(&pair.new));
        // What a deleted directory held is listed only where it was chosen alone.
        if new_dir.is_none() && self.paths.relation(&pair.path) != Relation::Above {
            return Ok(());
        }
        for name in self.candidates(old_dir, new_dir)? {
            let path = join(&pair.path, &name);
            if self.paths.relation(&path) == Relation::Apart {
                continue;
            }
            let (old, new) = self.look_up((old_dir, new_dir), &name)?;
            if !self.is_unchanged(&old, &new) {
                let old_path = join(&pair.old_path, &name);
                found.push(Pair { path, old_path, old, new, renamed: false });
            }
        }
        Ok(())
    }

    pub(super) fn look_up(
        &self,
        (old_dir, new_dir): (Option<&Entry>, Option<&Entry>),
        name: &OsStr,
    ) -> Result<(Option<Seen>, Option<Seen>)> {
        let old = old_dir.map_or(Ok(None), |dir| self.before.lookup(dir, name))?;
        let new = new_dir.map_or(Ok(None), |dir| self.after.lookup(dir, name))?;
        Ok((old.map(Seen::new), new.map(Seen::new)))
    }

    /// Whether both trees have the very same entry, with all beneath it.
    pub(super) fn is_unchanged(&self, old: &Option<Seen>, new: &Option<Seen>) -> bool {
        match (old, new) {
            (Some(old), _) if old.entry.is_dir() && old.entry.layer() < self.undone => false,
            (Some(old), Some(new)) => is_same_file(&old.metadata, &new.metadata),
            (old, new) => old.is_none() && new.is_none(),
        }
    }

    /// Whether the directory `new` shows the entries of `old` that both trees' layers hold.
    pub(super) fn merges(&self, old: &Entry, new: &Entry) -> Result<bool> {
        let Some(beneath) = new.beneath(self.top) else { return Ok(false) };
        let old = if self.undone == 0 { Some(old.clone()) } else { old.beneath(self.undone) };
        let Some(old) = old else { return Ok(false) };
        Ok(is_same_file(&self.before.metadata(&old)?, &self.after.metadata(&beneath)?))
    }

    /// The names under which two directories may differ.
    pub(super) fn candidates(
        &self,
        old: Option<&Entry>,
        new: Option<&Entry>,
    ) -> Result<BTreeSet<OsString>> {
        let continues = old.zip(new).map_or(Ok(false), |(old, new)| self.merges(old, new))?;
        let mut names = Vec::new();
        for (index, dir, own) in [(&self.after, new, self.top), (&self.before, old, self.undone)] {
            if let Some(dir) = dir {
                names.extend(index.names_in_top(dir, if continues { own } else { usize::MAX })?);
            }
        }
        let meant = |name: OsString| match hidden_by(&name) {
            Some(hidden) if self.after.rules().oci_whiteouts => hidden.into(),
            _ => name,
        };
        Ok(names.into_iter().map(meant).filter(|name| plyfs_host::is_plain_name(name)).collect())
    }
}

pub(super) fn root(index: &Index) -> Result<Option<Seen>> {
    let root = index.root().beneath(0);
    root.map(|entry| Ok(Seen { metadata: index.metadata(&entry)?, entry })).transpose()
}

/// Unlike `Path::join`, it leaves no spare room.
fn join(dir: &Path, name: &OsStr) -> PathBuf {
    let mut path = PathBuf::with_capacity(dir.as_os_str().len() + 1 + name.len());
    path.extend([dir.as_os_str(), name]);
    path
}

pub(super) fn directory(seen: &Option<Seen>) -> Option<&Entry> {
    seen.as_ref().map(|seen| &seen.entry).filter(|entry| entry.is_dir())
}
