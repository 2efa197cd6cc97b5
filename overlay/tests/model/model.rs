//! A filesystem in memory, which knows nothing of uppers, copies or markers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use plyfs_overlay::{RenameMode, XattrMode};
use rustix::io::{Errno, Result};

use crate::calls::{Call, Change, DIRECTORY_MODES, FILE_MODES, File, NAMES};
use crate::layers::{Entry, Layer};

const SETUID: u32 = 0o4000;
const SETGID: u32 = 0o2000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    File(Vec<u8>),
    Directory,
    Symlink(PathBuf),
    Fifo,
}

impl Content {
    pub(crate) fn holds_xattrs(&self) -> bool {
        matches!(self, Self::File(_) | Self::Directory)
    }
}

/// All that is compared of a file. In the model, `None` stands for any value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stat {
    pub(crate) content: Content,
    pub(crate) mode: u32,
    pub(crate) xattrs: BTreeMap<String, Vec<u8>>,
    pub(crate) mtime: Option<i64>,
    pub(crate) links: Option<u32>,
}

impl Stat {
    pub(crate) fn new(content: Content, mode: u32) -> Self {
        let links = (content != Content::Directory).then_some(1);
        Self { content, mode, xattrs: BTreeMap::new(), mtime: None, links }
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.content == Content::Directory
    }
}

/// By path below the root, which is left out.
pub(crate) type Tree = BTreeMap<PathBuf, Stat>;

#[track_caller]
pub(crate) fn assert_same(found: &Tree, model: &Tree) {
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(model.keys()));
    for ((path, found), wanted) in found.iter().zip(model.values()) {
        let (mtime, links) = (wanted.mtime.and(found.mtime), wanted.links.and(found.links));
        assert_eq!(&Stat { mtime, links, ..found.clone() }, wanted, "at {path:?}");
    }
}

pub(crate) struct Model {
    inodes: Vec<Stat>,
    /// The root has the empty path.
    names: BTreeMap<PathBuf, usize>,
    open: Vec<usize>,
    /// Whether the caller has `CAP_FSETID`.
    pub(crate) keeps_setid: bool,
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap()
}

impl Model {
    /// `layers` has the topmost first.
    pub(crate) fn over(layers: &[Layer]) -> Self {
        let (inodes, names) = (Vec::new(), BTreeMap::new());
        let mut model = Self { inodes, names, open: Vec::new(), keeps_setid: false };
        model.add("".into(), Stat::new(Content::Directory, 0o755));
        layers.iter().rev().for_each(|layer| model.cover(Path::new(""), layer));
        model
    }

    fn cover(&mut self, directory: &Path, layer: &Layer) {
        for (name, entry) in layer {
            let path = directory.join(name);
            if !matches!(entry, Entry::Directory { opaque: false, .. }) {
                self.take(&path);
            }
            match entry {
                Entry::Whiteout => {}
                Entry::Leaf(stat) => self.add(path, stat.clone()),
                Entry::Directory { stat, entries, .. } => {
                    self.add(path.clone(), stat.clone());
                    self.cover(&path, entries);
                }
            }
        }
    }

    pub(crate) fn tree(&self) -> Tree {
        self.names
            .iter()
            .skip(1)
            .map(|(path, &at)| (path.clone(), self.inodes[at].clone()))
            .collect()
    }

    pub(crate) fn open_files(&self) -> Tree {
        let stats = self.open.iter().map(|&at| self.inodes[at].clone());
        stats.enumerate().map(|(nth, stat)| (nth.to_string().into(), stat)).collect()
    }

    pub(crate) fn close_all(&mut self) {
        self.open.clear();
    }

    /// `apply` changes a directory's entries at another time than the view did.
    pub(crate) fn forget_directory_times(&mut self) {
        self.inodes.iter_mut().filter(|stat| stat.is_dir()).for_each(|stat| stat.mtime = None);
    }

    /// Without `index=on`, a lower file's names part at copy-up. Returns whether any file had two.
    pub(crate) fn split_hard_links(&mut self) -> bool {
        let mut linked = self.names.clone();
        linked.retain(|_, at| self.names.values().filter(|other| *other == at).count() > 1);
        for (path, &at) in &linked {
            self.add(path.clone(), Stat { links: None, ..self.inodes[at].clone() });
        }
        !linked.is_empty()
    }

    /// Gives `call` its paths. `None` if the kernel would refuse it without asking a filesystem.
    pub(crate) fn choose(&self, call: &Call<usize, usize>) -> Option<Call> {
        let pick = |n: usize, fits: &dyn Fn(&Path, &Stat) -> bool| {
            let fitting = self.names.iter().filter(|(path, at)| fits(path, &self.inodes[**at]));
            let paths = Vec::from_iter(fitting.map(|(path, _)| path));
            Some(paths[n.checked_rem(paths.len())?].clone())
        };
        let writable = |path: &Path| self.stat(path).is_none_or(|stat| stat.mode & 0o200 != 0);
        let place = |n: usize| {
            let directory = pick(n / NAMES.len(), &|path, stat| stat.is_dir() && writable(path))?;
            Some(directory.join(NAMES[n % NAMES.len()]))
        };
        // One in eight may be missing, or of another kind.
        let name = |n: usize, fits: fn(&Stat) -> bool| match n % 8 {
            7 => place(n / 8),
            _ => pick(n, &|path, stat| path.parent().is_some_and(writable) && fits(stat)),
        };
        let is_file = |stat: &Stat| matches!(stat.content, Content::File(_));
        Some(match call {
            Call::Create(at, content, mode) => Call::Create(place(*at)?, content.clone(), *mode),
            Call::Link(from, to) => Call::Link(pick(*from, &|_, it| !it.is_dir())?, place(*to)?),
            Call::Unlink(at) => Call::Unlink(name(*at, |stat| !stat.is_dir())?),
            Call::RemoveDir(at) => Call::RemoveDir(name(*at, Stat::is_dir)?),
            Call::Rename(from, to, mode) => {
                let (from, to) = (name(*from, |_| true)?, place(*to)?);
                let may_move = |path| !self.stat(path).is_some_and(Stat::is_dir) || writable(path);
                let onto_ancestor = *mode == RenameMode::Replace && parent(&from).starts_with(&to);
                let allowed = parent(&from) == parent(&to) || may_move(&from) && may_move(&to);
                (allowed && !onto_ancestor).then_some(())?;
                Call::Rename(from, to, *mode)
            }
            Call::Open(at) => Call::Open(pick(*at, &|_, stat| is_file(stat))?),
            Call::Change(n, change) => {
                let fits = |stat: &Stat| match change {
                    Change::Write(..) | Change::Truncate(_) => {
                        is_file(stat) && stat.mode & 0o200 != 0
                    }
                    Change::Chmod(_) => !matches!(stat.content, Content::Symlink(_)),
                    Change::SetTime(_) => true,
                    _ => stat.content.holds_xattrs() && stat.mode & 0o200 != 0,
                };
                let file = match n.checked_rem(self.open.len()).filter(|_| n % 3 == 2) {
                    Some(nth) => File::Open(nth),
                    None => File::At(pick(*n, &|path, it| path.parent().is_some() && fits(it))?),
                };
                let stat = Some(&self.inodes[self.inode(&file)]).filter(|stat| fits(stat))?;
                let modes = if stat.is_dir() { DIRECTORY_MODES } else { FILE_MODES };
                match change {
                    Change::Chmod(n) => {
                        Call::Change(file, Change::Chmod(modes[*n as usize % modes.len()]))
                    }
                    _ => Call::Change(file, change.clone()),
                }
            }
        })
    }

    pub(crate) fn run(&mut self, call: &Call) -> Result<()> {
        match call {
            Call::Create(path, ..) | Call::Link(_, path) if self.names.contains_key(path) => {
                return Err(Errno::EXIST);
            }
            Call::Create(path, content, mode) => {
                let inherited = self.stat(parent(path)).unwrap().mode & SETGID;
                let is_dir = *content == Content::Directory;
                let mode = if is_dir { mode & !SETGID | inherited } else { *mode };
                self.add(path.clone(), Stat::new(content.clone(), mode));
                self.touch_parent(path);
            }
            Call::Link(from, to) => {
                let at = self.names[from];
                self.names.insert(to.clone(), at);
                self.inodes[at].links.iter_mut().for_each(|links| *links += 1);
                self.touch_parent(to);
            }
            Call::Unlink(path) => self.remove(path, false)?,
            Call::RemoveDir(path) => self.remove(path, true)?,
            Call::Rename(from, to, mode) => self.rename(from, to, *mode)?,
            Call::Open(path) => self.open.push(self.names[path]),
            Call::Change(file, change) => self.change(self.inode(file), change)?,
        }
        Ok(())
    }

    fn remove(&mut self, path: &Path, as_dir: bool) -> Result<()> {
        let at = *self.names.get(path).ok_or(Errno::NOENT)?;
        match (as_dir, self.inodes[at].is_dir()) {
            (true, false) => return Err(Errno::NOTDIR),
            (false, true) => return Err(Errno::ISDIR),
            _ if self.names.keys().any(|it| it.parent() == Some(path)) => {
                return Err(Errno::NOTEMPTY);
            }
            _ => self.names.remove(path),
        };
        self.inodes[at].links.iter_mut().for_each(|links| *links -= 1);
        self.touch_parent(path);
        Ok(())
    }

    fn rename(&mut self, from: &Path, to: &Path, mode: RenameMode) -> Result<()> {
        let source = *self.names.get(from).ok_or(Errno::NOENT)?;
        match (mode, self.names.get(to)) {
            (RenameMode::NoReplace, Some(_)) => return Err(Errno::EXIST),
            (RenameMode::Exchange, None) => return Err(Errno::NOENT),
            (_, Some(&target)) if target == source => return Ok(()),
            _ if to.starts_with(from) || from.starts_with(to) => return Err(Errno::INVAL),
            (RenameMode::Replace, Some(_)) => self.remove(to, self.inodes[source].is_dir())?,
            _ => {}
        }
        for (moved, place) in [(self.take(from), to), (self.take(to), from)] {
            let placed = |rest: PathBuf| place.components().chain(rest.components()).collect();
            self.names.extend(moved.into_iter().map(|(rest, at)| (placed(rest), at)));
            self.touch_parent(place);
        }
        Ok(())
    }

    fn change(&mut self, at: usize, change: &Change) -> Result<()> {
        let stat = &mut self.inodes[at];
        match (change, &mut stat.content) {
            (Change::Write(offset, new), Content::File(data)) => {
                let (start, end) = (*offset as usize, *offset as usize + new.len());
                data.resize(data.len().max(end), 0);
                data[start..end].copy_from_slice(new);
            }
            (Change::Truncate(size), Content::File(data)) => data.resize(*size as usize, 0),
            (Change::Write(..) | Change::Truncate(_), _) => unreachable!("only files are chosen"),
            (Change::Chmod(mode), _) => stat.mode = *mode,
            (Change::SetTime(time), _) => stat.mtime = Some(*time),
            (Change::SetXattr(key, value, mode), _) => match (mode, stat.xattrs.contains_key(*key))
            {
                (XattrMode::Create, true) => return Err(Errno::EXIST),
                (XattrMode::Replace, false) => return Err(Errno::NODATA),
                _ => drop(stat.xattrs.insert(key.to_string(), value.clone())),
            },
            (Change::RemoveXattr(key), _) => drop(stat.xattrs.remove(*key).ok_or(Errno::NODATA)?),
        }
        if matches!(change, Change::Write(..) | Change::Truncate(_)) {
            stat.mtime = None;
            // Setgid grants nothing without the group's execute bit, and then stays.
            let lost = if stat.mode & 0o010 == 0 { SETUID } else { SETUID | SETGID };
            stat.mode &= if self.keeps_setid { !0 } else { !lost };
        }
        Ok(())
    }

    fn stat(&self, path: &Path) -> Option<&Stat> {
        self.names.get(path).map(|&at| &self.inodes[at])
    }

    fn inode(&self, file: &File) -> usize {
        match file {
            File::At(path) => self.names[path],
            File::Open(nth) => self.open[*nth],
        }
    }

    fn add(&mut self, path: PathBuf, stat: Stat) {
        self.names.insert(path, self.inodes.len());
        self.inodes.push(stat);
    }

    /// Takes `path` and all below it out of the tree, and returns them relative to `path`.
    fn take(&mut self, path: &Path) -> Vec<(PathBuf, usize)> {
        let inside = |(name, &at): (&PathBuf, _)| Some((name.strip_prefix(path).ok()?.into(), at));
        let taken = self.names.iter().filter_map(inside).collect();
        self.names.retain(|name, _| !name.starts_with(path));
        taken
    }

    fn touch_parent(&mut self, path: &Path) {
        self.inodes[self.names[parent(path)]].mtime = None;
    }
}
