//! Telling which new entries are old ones under another name.
//!
//! Redirects and plyfs's own copies say where they come from. The kernel's copies of files do not,
//! but they keep their size, time and contents.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plyfs_layer_index::markers::{REDIRECT, Redirect, SOURCE};
use plyfs_layer_index::{Metadata, Result};
use rustix::io::Errno;

use super::walk::Pair;
use super::{ChangeSet, Relation, Seen};
use crate::tree::source_path;

impl ChangeSet<'_> {
    pub(super) fn pairs_with_renames(&self) -> Result<Vec<Pair>> {
        let mut moved = HashSet::new();
        let trace = |pair: &mut Pair| {
            let (None, Some(new)) = (&pair.old, &pair.new) else { return Ok(()) };
            let Some(origin) = self.origin(&pair.old_path, new)? else { return Ok(()) };
            if !self.is_on_one_side(&origin, &pair.path) {
                return Ok(());
            }
            let old =
                self.before.resolve(&origin)?.filter(|(_, old)| old.kind == new.metadata.kind);
            if old.is_some() && !self.is_still_at(&origin)? && moved.insert(origin.clone()) {
                (pair.old, pair.old_path, pair.renamed) = (old.map(Seen::new), origin, true);
            }
            Ok(())
        };
        let mut pairs = self.pairs_where(trace, |pair| match (&pair.old, &pair.new) {
            (Some(old), Some(new)) if !pair.renamed && new.metadata.is_dir() => {
                Ok(self.change_of(pair, old, new)?.is_some())
            }
            _ => Ok(!pair.is_leftover()),
        })?;
        pairs.retain(|pair| pair.new.is_some() || !moved.contains(&pair.old_path));
        self.match_by_contents(&mut pairs)?;
        Ok(pairs)
    }

    fn is_on_one_side(&self, a: &Path, b: &Path) -> bool {
        let is_inside = |path: &Path, border| path.starts_with(border) && path != border;
        let is_chosen = |path| self.paths.relation(path) == Relation::Within;
        is_chosen(a)
            && is_chosen(b)
            && self.border.as_deref().is_none_or(|it| {
                is_inside(a, it) == is_inside(b, it) && !it.starts_with(a) && !it.starts_with(b)
            })
    }

    /// Where the markers of `new` say that it was. `old_path` is its name in its old directory.
    pub(super) fn origin(&self, old_path: &Path, new: &Seen) -> Result<Option<PathBuf>> {
        let (mut origin, mut layer) = (None, new.entry.layer());
        let mut next = if layer < self.top { self.marked_origin(old_path, new)? } else { None };
        // A sealed layer may have had it from another.
        while let Some(path) = next.take() {
            if layer + 1 < self.top
                && let Some(earlier) = self.after.restacked(None, layer + 1)?.resolve(&path)?
            {
                layer += 1 + earlier.0.layer();
                if layer < self.top {
                    next = self.marked_origin(&path, &Seen::new(earlier))?;
                }
            }
            origin = Some(path);
        }
        Ok(origin)
    }

    fn marked_origin(&self, old_path: &Path, new: &Seen) -> Result<Option<PathBuf>> {
        let marker =
            |name| match self.after.xattr(&new.entry, &self.after.rules().namespace.key(name)) {
                Err(error) if error.is(Errno::ACCESS) || error.is(Errno::NOTSUP) => Ok(None),
                other => other,
            };
        Ok(match marker(REDIRECT)?.as_deref().and_then(Redirect::parse) {
            Some(Redirect::Absolute(names)) => Some(names.into_iter().collect()),
            Some(Redirect::Sibling(name)) => Some(old_path.with_file_name(name)),
            None => marker(SOURCE)?.and_then(|value| {
                let path = source_path(&value, &new.metadata)?.strip_prefix(b"/")?;
                Some(PathBuf::from(OsStr::from_bytes(path)))
                    .filter(|path| !path.as_os_str().is_empty())
            }),
        })
    }

    /// Whether the entry that was at `path` is there still, so that a copy of it is another link.
    fn is_still_at(&self, path: &Path) -> Result<bool> {
        let Some(now) = self.after.resolve(path)?.map(Seen::new) else { return Ok(false) };
        Ok(now.entry.layer() >= self.top
            || self.origin(path, &now)?.is_some_and(|origin| origin == path))
    }

    fn match_by_contents(&self, pairs: &mut Vec<Pair>) -> Result<()> {
        /// Trees of many equal-looking files must not take quadratic time.
        const MOST_TRIES: usize = 8;
        let look = |seen: &Seen| {
            let Metadata { kind, size, mtime, .. } = seen.metadata;
            (!seen.metadata.is_dir() && size > 0).then_some((
                kind,
                size,
                mtime.seconds,
                mtime.nanoseconds,
            ))
        };
        let mut deleted: HashMap<_, Vec<usize>> = HashMap::new();
        for (at, pair) in pairs.iter().enumerate().rev().filter(|(_, pair)| pair.new.is_none()) {
            if let Some(look) = pair.old.as_ref().and_then(look) {
                deleted.entry(look).or_default().push(at);
            }
        }
        for at in 0..pairs.len() {
            let (None, Some(new)) = (&pairs[at].old, pairs[at].new.clone()) else { continue };
            let Some(candidates) = look(&new).and_then(|look| deleted.get_mut(&look)) else {
                continue;
            };
            for nth in (0..candidates.len()).rev().take(MOST_TRIES) {
                if !self.is_on_one_side(&pairs[candidates[nth]].old_path, &pairs[at].path) {
                    continue;
                }
                let source = &mut pairs[candidates[nth]];
                if source.old.as_ref().map_or(Ok(false), |old| self.has_same_contents(old, &new))? {
                    let (old, old_path) = (source.old.take(), source.old_path.clone());
                    (pairs[at].old, pairs[at].old_path, pairs[at].renamed) = (old, old_path, true);
                    candidates.remove(nth);
                    break;
                }
            }
        }
        pairs.retain(|pair| pair.old.is_some() || pair.new.is_some());
        Ok(())
    }
}
