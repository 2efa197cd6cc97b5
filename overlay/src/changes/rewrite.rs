//! Writing changes, or a part of them, as one new layer with its records.
//!
//! The layer is made of copies, and has no redirect and no metacopy file. What turns out to be no
//! change is left out of it.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use plyfs_host::{Access, At, Handle, Object, PORTABLE};
use plyfs_layer_index::markers::{OPAQUE, SOURCE};
use plyfs_layer_index::{Device, FileKind, Metadata, Result, Timestamp};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::walk::{Pair, directory, root};
use super::{Bases, Basis, ChangeSet, Paths, Relation, Seen, Side, imitate};
use crate::options::Config;
use crate::records::{Base, Log, Record, originals};
use crate::tree::source_marker;
use crate::upper::{copy_data, write_all};
use crate::work::{Shape, make, make_whiteout};

/// Which changes a new layer gets.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub enum Part<'a> {
    All,
    /// All, and no directory hides what the lower one gets later.
    Transparent,
    /// Those at these paths, to be applied.
    Only(&'a Paths, &'a Settlements),
    /// Those that are left once these paths show the lower entries again.
    Except(&'a Paths),
    /// Those that are left once these paths were applied.
    Unapplied(&'a Paths),
    /// What will take them back once they are applied. It gets no records.
    Reverse,
}

/// What is to become of entries that have changed in the lowers too, as those were at a [`Basis`].
#[doc(hidden)]
pub type Settlements = HashMap<PathBuf, (Settlement, Basis)>;

#[doc(hidden)]
pub enum Settlement {
    Ours,
    Theirs,
    Merged { text: Vec<u8>, permissions: u32 },
}

/// How much a layer holds.
#[doc(hidden)]
#[derive(Clone, Copy, Default)]
pub struct LayerSize {
    pub entries: u64,
    /// On the disk.
    pub bytes: u64,
}

impl LayerSize {
    pub(crate) fn add(&mut self, file: &Metadata) {
        self.entries += 1;
        self.bytes +=
            file.blocks * 512 / u64::from(if file.is_dir() { 1 } else { file.nlink.max(1) });
    }
}

struct Rewrite<'a> {
    set: &'a ChangeSet<'a>,
    part: Part<'a>,
    root: &'a Handle,
    size: LayerSize,
    /// Where each hard-linked file has its first copy.
    copies: HashMap<(Device, u64), PathBuf>,
    /// The paths whose records go along, each with whether those beneath it do too.
    recorded: HashMap<PathBuf, Beneath>,
    /// The directories that an apply has made.
    made_real: HashSet<PathBuf>,
}

#[derive(PartialEq)]
enum Beneath {
    Visited,
    Covered,
}

/// A directory of the new layer that is being filled.
struct Level {
    pair: Pair,
    dir: Handle,
    /// The side whose attributes it gets.
    model: Side,
    names: Vec<OsString>,
    /// No lower entry shows in it.
    hides: bool,
    /// It stays even if it gets no entry.
    is_needed: bool,
}

impl ChangeSet<'_> {
    /// Makes the upper and work folder of `layer`, which must be missing. Nothing is synced.
    #[doc(hidden)]
    pub fn write_layer(&self, layer: &Config, part: Part<'_>) -> Result<LayerSize> {
        for folder in layer.upper.iter().chain(&layer.work) {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let bases = Bases::of(layer)?.ok_or(Errno::INVAL)?;
        let log = bases.restart()?;
        let (size, copies, recorded, made_real) = Default::default();
        let mut rewrite =
            Rewrite { set: self, part, root: &bases.upper, size, copies, recorded, made_real };
        rewrite.walk()?;
        rewrite.write_records(&log, &bases.work)?;
        Ok(rewrite.size)
    }
}

impl Pair {
    /// Whether the directory that `side` has takes the place of another type of file. Only an opaque
    /// one may take that of a symlink.
    fn replaces_by_folder(&self, side: Side) -> bool {
        let other = if side == Side::Before { &self.new } else { &self.old };
        other.as_ref().is_some_and(|other| !other.entry.is_dir())
    }

    fn on(&self, side: Side) -> &Option<Seen> {
        if side == Side::Before { &self.old } else { &self.new }
    }
}

impl Rewrite<'_> {
    fn walk(&mut self) -> Result<()> {
        let (old, new, path) = (root(&self.set.before)?, root(&self.set.after)?, PathBuf::new());
        let pair = Pair { old_path: path.clone(), path, old, new, renamed: false };
        let model = match self.part {
            Part::Reverse => Side::Before,
            Part::Only(paths, _) if !paths.covers(&pair.path) => Side::Before,
            _ => Side::After,
        };
        self.recorded.extend((model == Side::After).then(|| (pair.path.clone(), Beneath::Visited)));
        let mut open = vec![self.level(pair, self.root.duplicate()?, model)?];
        while let Some(mut level) = open.pop() {
            let Some(name) = level.names.pop() else {
                self.leave(&level, open.last_mut()).map_err(|error| level.pair.blame(error))?;
                continue;
            };
            let below = self.visit(&mut level, &name).map_err(|error| {
                error.during(format_args!("cannot copy {:?}", level.pair.path.join(&name)))
            })?;
            open.extend([level].into_iter().chain(below));
        }
        Ok(())
    }

    fn level(&self, pair: Pair, dir: Handle, model: Side) -> Result<Level> {
        let names = self.set.candidates(directory(&pair.old), directory(&pair.new))?;
        let names = names.into_iter().rev().collect();
        Ok(Level { pair, dir, model, names, hides: false, is_needed: false })
    }

    fn visit(&mut self, level: &mut Level, name: &OsStr) -> Result<Option<Level>> {
        let dirs = (directory(&level.pair.old), directory(&level.pair.new));
        let ((old, new), path) = (self.set.look_up(dirs, name)?, level.pair.path.join(name));
        if self.set.is_unchanged(&old, &new) && !(level.hides && new.is_some()) {
            return Ok(None);
        }
        let pair = Pair { old_path: path.clone(), path, old, new, renamed: false };
        let (was_dir, is_dir) = (directory(&pair.old).is_some(), directory(&pair.new).is_some());
        let relation = match self.part {
            Part::All | Part::Transparent | Part::Reverse => Relation::Apart,
            Part::Only(paths, _) | Part::Except(paths) | Part::Unapplied(paths) => {
                paths.relation(&pair.path)
            }
        };
        let model = match (self.part, relation) {
            (Part::Reverse, _) => return self.take(level, pair, Side::Before),
            (Part::Only(..), Relation::Above) if was_dir => Side::Before,
            (_, Relation::Above) if is_dir => Side::After,
            (Part::Except(_), Relation::Above) if was_dir => Side::Before,
            (Part::Only(_, settled), Relation::Within) => {
                let is_theirs = matches!(settled.get(&pair.path), Some((Settlement::Theirs, _)));
                return self.take(level, pair, if is_theirs { Side::Before } else { Side::After });
            }
            (Part::Only(..), _) | (_, Relation::Within) => return Ok(None),
            _ => return self.take(level, pair, Side::After),
        };
        // A directory on the way to a chosen path. Whiteouts say what is gone from it.
        if model == Side::After {
            self.recorded.insert(pair.path.clone(), Beneath::Visited);
            let is_applied = was_dir && matches!(self.part, Part::Unapplied(_));
            self.made_real.extend(is_applied.then(|| pair.path.clone()));
        }
        let is_needed = !matches!(self.part, Part::Only(..)) && is_dir && self.differs(&pair)?;
        let dir = make((&level.dir, name), Shape::plain(FileKind::Directory), 0o700)?;
        if pair.replaces_by_folder(model) {
            self.mark(&dir, OPAQUE, b"y")?;
        }
        Ok(Some(Level { is_needed, ..self.level(pair, dir, model)? }))
    }

    /// Makes the layer show what `side` has, with all beneath it.
    fn take(&mut self, level: &mut Level, pair: Pair, side: Side) -> Result<Option<Level>> {
        let name = pair.path.file_name().unwrap_or_default().to_owned();
        let (at, is_dir) = ((&level.dir, &*name), directory(pair.on(side)).is_some());
        let beneath = if is_dir { Beneath::Visited } else { Beneath::Covered };
        self.recorded.insert(pair.path.clone(), beneath);
        let is_reverse = matches!(self.part, Part::Reverse);
        if is_dir {
            let dir = make(at, Shape::plain(FileKind::Directory), 0o700)?;
            let is_opaque = match (directory(&pair.old), directory(&pair.new)) {
                (Some(old), Some(new))
                    if !matches!(self.part, Part::Reverse | Part::Transparent) =>
                {
                    !self.set.merges(old, new)?
                }
                _ => false,
            };
            if (is_opaque || pair.replaces_by_folder(side)) && !level.hides {
                self.mark(&dir, OPAQUE, b"y")?;
            }
            self.mark_source(&dir, &pair, side)?;
            let hides = level.hides || is_opaque;
            let is_needed = hides || is_reverse || self.differs(&pair)?;
            return Ok(Some(Level { hides, is_needed, ..self.level(pair, dir, side)? }));
        }
        let is_change = match side {
            // Also one that stays the same, since the apply may put another inode there.
            Side::Before => is_reverse,
            Side::After => self.differs(&pair)?,
        };
        match pair.on(side) {
            None if is_change && !level.hides => self.white_out(at)?,
            Some(file) if is_change || level.hides => self.copy(at, &pair, (side, file))?,
            _ => return Ok(None),
        }
        level.is_needed = true;
        Ok(None)
    }

    /// Two files may differ in which other names they have.
    fn differs(&self, pair: &Pair) -> Result<bool> {
        let (Some(old), Some(new)) = (&pair.old, &pair.new) else { return Ok(true) };
        Ok(new.metadata.is_hard_linked() || self.set.change_of(pair, old, new)?.is_some())
    }

    fn white_out(&mut self, at: At<'_>) -> Result<()> {
        make_whiteout(at, self.set.after.rules().namespace)?;
        self.size.entries += 1;
        // The kernel heeds a whiteout that is a file only in directories that are marked so.
        if !PORTABLE && at.0.metadata_of(at.1)?.is_some_and(|made| made.kind == FileKind::File) {
            [self.root, at.0].into_iter().try_for_each(|dir| self.mark(dir, OPAQUE, b"x"))?;
        }
        Ok(())
    }

    fn copy(&mut self, at: At<'_>, pair: &Pair, (side, file): (Side, &Seen)) -> Result<()> {
        let (index, mut wanted) = (self.set.tree(side), file.metadata);
        let mut merged = None;
        if let Part::Only(_, settled) = self.part
            && let Some((Settlement::Merged { text, permissions }, _)) = settled.get(&pair.path)
        {
            (merged, wanted.permissions, wanted.mtime) =
                (Some(text), *permissions, Timestamp::now());
        }
        let link = (wanted.is_hard_linked() && merged.is_none())
            .then_some((wanted.filesystem, wanted.ino));
        if let Some(first) = link.and_then(|file| self.copies.get(&file)) {
            let open = |dir: Handle, name| dir.open(name, Access::Inspect);
            self.size.entries += 1;
            return Ok(first.iter().try_fold(self.root.duplicate()?, open)?.link(at)?);
        }
        let data = match wanted.kind {
            // A socket means nothing without its listener, and macOS cannot make one here.
            FileKind::Socket if PORTABLE => return Ok(()),
            FileKind::File => match index.open_data(&file.entry) {
                Err(error) if error.is(Errno::ACCESS) && matches!(self.part, Part::Reverse) => {
                    tracing::warn!("{:?} may not be read, so no undo can bring it back", pair.path);
                    return Ok(());
                }
                opened => Some(opened?),
            },
            _ => None,
        };
        let target = (wanted.kind == FileKind::Symlink).then(|| index.read_link(&file.entry));
        let target = &target.transpose()?.unwrap_or_default();
        let copy = make(at, Shape { kind: wanted.kind, rdev: wanted.rdev, target }, 0o600)?;
        if let Some(data) = data {
            match merged {
                Some(text) => write_all(&copy, text)?,
                None => _ = copy_data(&data, &copy, u64::MAX)?,
            }
            self.mark_source(&copy, pair, side)?;
        }
        imitate(&copy, (index, &file.entry), &wanted)?;
        self.size.add(&copy.metadata()?);
        self.copies.extend(link.map(|file| (file, pair.path.clone())));
        Ok(())
    }

    fn leave(&mut self, level: &Level, parent: Option<&mut Level>) -> Result<()> {
        if let Some(parent) = parent {
            if !level.is_needed {
                return Ok(parent
                    .dir
                    .remove_dir(level.pair.path.file_name().unwrap_or_default())?);
            }
            parent.is_needed = true;
            self.size.add(&level.dir.metadata()?);
        }
        let model = level.pair.on(level.model).as_ref().ok_or(Errno::NOENT)?;
        imitate(&level.dir, (self.set.tree(level.model), &model.entry), &model.metadata)
    }

    /// So that a rename is still listed as one.
    fn mark_source(&self, copy: &Handle, pair: &Pair, side: Side) -> Result<()> {
        let Some(new) = pair.new.as_ref().filter(|_| side == Side::After) else { return Ok(()) };
        let Some(origin) = self.set.origin(&pair.path, new)? else { return Ok(()) };
        source_marker(&copy.metadata()?, &origin).map_or(Ok(()), |it| self.mark(copy, SOURCE, &it))
    }

    fn mark(&self, file: &Handle, marker: &str, value: &[u8]) -> Result<()> {
        let key = self.set.after.rules().namespace.key(marker);
        Ok(Object::Open(file).set_xattr(&key, value, XattrFlags::empty())?)
    }

    fn write_records(&self, log: &Log, work: &Handle) -> Result<()> {
        let old = self.set.records();
        let is_covered = |path: &Path| self.recorded.get(path) == Some(&Beneath::Covered);
        let goes_along =
            |path: &Path| self.recorded.contains_key(path) || path.ancestors().any(is_covered);
        let mut records = Vec::from_iter(old.started.map(Record::Served));
        for (path, base) in old.bases.iter().filter(|(path, _)| goes_along(path)) {
            records.extend(old.about(path, path));
            match base {
                Base::Absent if self.made_real.contains(path) => {
                    records.push(Record::Took(path, self.set.basis(path)?.0));
                }
                Base::Was(stamp) if !matches!(self.part, Part::Only(..) | Part::Reverse) => {
                    let data = self.set.kept_data(stamp)?;
                    data.map_or(Ok(()), |data| originals::keep(work, stamp, &data))?;
                }
                _ => {}
            }
        }
        if let Part::Only(_, settled) = self.part {
            records.extend(settled.iter().map(|(path, (_, basis))| Record::Took(path, basis.0)));
        }
        if matches!(self.part, Part::Reverse) { Ok(()) } else { log.add(records) }
    }
}
