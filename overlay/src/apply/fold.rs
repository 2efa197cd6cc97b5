//! The walk over the upper layer, with the lower directory of the same path beside it.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use plyfs_layer_index::host::{Access, Handle, Object, PORTABLE};
use plyfs_layer_index::markers::{OPAQUE, is_whiteout_device};
use plyfs_layer_index::{Entry, FileKind, Index, Metadata, Result};

use super::attributes;
use super::transfer::{Transfer, clear, make_writable};
use crate::sys;
use crate::upper::{Shape, Upper, make, make_whiteout};

pub(super) struct Fold<'a> {
    pub(super) upper: &'a Upper,
    pub(super) lowers: Index,
    pub(super) target: &'a Handle,
    /// The paths of the entries that differ from the lower layers'.
    pub(super) changed: HashSet<PathBuf>,
    transfer: Transfer<'a>,
}

/// An upper directory and the lower one that takes its entries.
pub(super) struct Level {
    pub(super) path: PathBuf,
    pub(super) from: Handle,
    pub(super) to: Handle,
    /// The upper directory's attributes, from before its entries went.
    metadata: Metadata,
    /// The directory in the lower layers, unless what they had there is gone.
    lower: Option<Entry>,
    /// Those still to be folded, last first.
    pub(super) names: Vec<OsString>,
    pub(super) staging: Option<OsString>,
    /// Entries that the lower directory has taken over, to be deleted once that is synced.
    done: Vec<(OsString, FileKind)>,
}

impl<'a> Fold<'a> {
    pub(super) fn new(
        upper: &'a Upper,
        lowers: Index,
        target: &'a Handle,
        changed: HashSet<PathBuf>,
    ) -> Self {
        Self { upper, lowers, target, changed, transfer: Transfer::new(upper, target) }
    }

    pub(super) fn run(mut self) -> Result<()> {
        let (from, to) =
            (self.upper.root().reopen(Access::Inspect)?, self.target.reopen(Access::Inspect)?);
        let mut open = vec![self.level(PathBuf::new(), from, to, Some(self.lowers.root()))?];
        while let Some(level) = open.last_mut() {
            let path = level.path.join(level.names.last().map_or(OsStr::new("."), |name| name));
            let blame = |error: plyfs_layer_index::Error| {
                error.during(format_args!("cannot apply {path:?}"))
            };
            if let Some(name) = level.names.pop() {
                let below = self.fold_entry(level, name).map_err(blame)?;
                open.extend(below);
                continue;
            }
            self.finish(level).map_err(blame)?;
            let name = open.pop().and_then(|level| level.path.file_name().map(OsString::from));
            if let Some((parent, name)) = open.last_mut().zip(name) {
                parent.done.push((name, FileKind::Directory));
            }
        }
        Ok(())
    }

    fn level(
        &self,
        path: PathBuf,
        from: Handle,
        to: Handle,
        lower: Option<Entry>,
    ) -> Result<Level> {
        let (metadata, mut names) = (self.upper.metadata(&from)?, self.upper.list(&from)?);
        names.sort_unstable_by(|a, b| b.cmp(a));
        if PORTABLE {
            // Deletions go first, since they may free another spelling of a new name.
            let mut deleted = HashSet::new();
            for name in &names {
                deleted.extend(self.is_whiteout(&from, name)?.then(|| name.clone()));
            }
            names.sort_by_key(|name| deleted.contains(name));
        }
        if !names.is_empty() {
            make_writable(&to)?;
        }
        Ok(Level { path, from, to, metadata, lower, names, staging: None, done: Vec::new() })
    }

    /// Returns the level to go on with, for a directory.
    fn fold_entry(&mut self, level: &mut Level, name: OsString) -> Result<Option<Level>> {
        let Some(real) = self.upper.metadata_of(&level.from, &name)? else { return Ok(None) };
        if real.is_dir() {
            return self.enter(level, &name).map(Some);
        }
        if self.is_whiteout(&level.from, &name)? {
            clear((&level.to, &name))?;
            if self.shows_deeper(level.lower.as_ref(), &name) {
                make_whiteout((&level.to, &name), self.upper.rules().namespace)?;
            }
        } else if (level.lower.is_none() || self.changed.contains(&level.path.join(&name)))
            && self.transfer.put(level, &name, &real)?
        {
            return Ok(None);
        }
        level.done.push((name, real.kind));
        Ok(None)
    }

    pub(super) fn is_whiteout(&self, dir: &Handle, name: &OsStr) -> Result<bool> {
        let Some(mut real) = self.upper.metadata_of(dir, name)? else { return Ok(false) };
        Ok(is_whiteout_device(&real)
            || self.upper.markers(Object::At(dir, name), &mut real)?.whiteout)
    }

    /// Whether the layers under the target have `name`. One that cannot be read still counts.
    pub(super) fn shows_deeper(&self, lower: Option<&Entry>, name: &OsStr) -> bool {
        let deeper = lower.and_then(|lower| lower.beneath(1));
        deeper.is_some_and(|deeper| !matches!(self.lowers.lookup(&deeper, name), Ok(None)))
    }

    fn enter(&self, level: &Level, name: &OsStr) -> Result<Level> {
        let (upper, at) = (self.upper, (&level.to, name));
        let from = upper.open(&level.from, name, FileKind::Directory, Access::Inspect)?;
        let (object, there) = (Object::Open(&from), level.to.metadata_of(name)?);
        let is_opaque = upper.markers(object, &mut upper.metadata(&from)?)?.opaque;
        if !is_opaque && there.is_none_or(|there| there.is_dir()) {
            let lower =
                level.lower.as_ref().map_or(Ok(None), |lower| self.lowers.lookup(lower, name))?;
            let to = match there {
                Some(_) => level.to.open_dir(name)?,
                None => make(at, Shape::plain(FileKind::Directory), 0o700)?,
            };
            let lower = lower.map(|(entry, _)| entry).filter(Entry::is_dir);
            return self.level(level.path.join(name), from, to, lower);
        }
        // While the lower layer has nothing under this name, the deeper ones would show through.
        let hides_deeper = self.shows_deeper(level.lower.as_ref(), name);
        if hides_deeper && !is_opaque {
            upper.set_marker(object, OPAQUE, b"y")?;
            upper.sync(&from)?;
        }
        clear(at)?;
        let to = make(at, Shape::plain(FileKind::Directory), 0o700)?;
        if hides_deeper {
            upper.set_marker(Object::Open(&to), OPAQUE, b"y")?;
        }
        upper.sync(&to).and_then(|()| upper.sync(&level.to))?;
        attributes::make_transparent(upper, &from)?;
        upper.sync(&from)?;
        self.level(level.path.join(name), from, to, None)
    }

    fn finish(&self, level: &Level) -> Result<()> {
        let Level { from, to, metadata, .. } = level;
        let readable = to.reopen(Access::Read).or_else(|_| to.reopen(Access::Inspect))?;
        let is_root = level.path.as_os_str().is_empty();
        attributes::copy_to_directory(self.upper, (from, metadata), to, is_root)?;
        self.upper.sync(&readable)?;
        let removed =
            level.done.iter().try_for_each(|(name, kind)| self.upper.remove((from, name), *kind));
        removed.and(sys::restore_times(from, metadata).map_err(Into::into))?;
        if is_root { self.upper.sync(from) } else { Ok(()) }
    }
}
