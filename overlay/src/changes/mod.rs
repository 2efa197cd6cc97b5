//! What an upper layer changes: the tree with it, compared with the tree without it.
//!
//! Only the upper layer is listed, and those lower directories whose entries it hides or moves.

mod as_written;
mod bases;
mod check;
mod compare;
mod conflicts;
mod folders;
mod ids;
mod imitate;
mod layer;
mod paths;
mod renames;
mod rewrite;
mod sealed;
mod split;
mod walk;

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use plyfs_host::{Contents, Handle, Object};
use plyfs_layer_index::{Entry, Error, FileKind, Index, Metadata, Result, StatOverride};
use rustix::io::Errno;

pub use self::bases::Bases;
pub use self::check::{Finding, Flaw, check};
pub(crate) use self::conflicts::{Survey, Unused};
pub(crate) use self::folders::Edits;
pub use self::ids::visit_ids;
pub(crate) use self::imitate::{imitate, readable_mode};
pub use self::layer::Step;
pub use self::paths::Paths;
use self::paths::Relation;
pub use self::rewrite::{LayerSize, Part, Settlement, Settlements};
pub use self::sealed::{Basis, Original};
use self::walk::Pair;
use crate::options::{Config, rules_for};
use crate::overlay::Overlay;
use crate::records::Records;
use crate::tree::{Frozen, Tree};
use crate::upper::check_layers;

const DESCRIPTORS: usize = 512;

/// One entry that the upper layer changes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// Where it is, relative to the root, which is `.`.
    pub path: PathBuf,
    /// Where the lower layers have it, if that is elsewhere: it was renamed, or a directory above it.
    pub from: Option<PathBuf>,
    /// Whether it is a directory or, if deleted, was one.
    pub is_dir: bool,
    /// What happened to it.
    pub kind: ChangeKind,
    /// For a deleted directory, how many entries it held at any depth, as far as they may be read.
    pub held: u64,
}

impl Change {
    #[doc(hidden)]
    pub fn new(path: PathBuf, kind: ChangeKind, is_dir: bool) -> Self {
        Self { path, from: None, is_dir, kind, held: 0 }
    }
}

/// What happened to an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ChangeKind {
    /// The lower layers have no such name.
    Added,
    /// It had another name. If it also changed, a second change follows.
    Renamed,
    /// Its type or contents differ.
    Modified,
    /// It is gone. What a deleted directory held is not listed.
    Deleted,
    /// Only its owner, mode, attributes or, unless it is a directory, modification time differ.
    Metadata,
}

/// One of the two trees that a [`ChangeSet`] compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The lower layers alone.
    Before,
    /// The merged view.
    After,
}

/// The changes of an upper layer. Those of a live overlay hold its writers until this is dropped.
///
/// ```
/// use plyfs_overlay::{ChangeKind, ChangeSet, Config, Overlay};
/// # use std::fs;
/// # let home = tempfile::tempdir()?;
/// # let [inputs, upper, work] = ["inputs", "upper", "upper.work"].map(|name| home.path().join(name));
/// # [&inputs, &upper, &work].into_iter().try_for_each(fs::create_dir)?;
/// # fs::write(upper.join("out"), "built")?;
///
/// // An action has written `out`.
/// let mut config = Config::default();
/// (config.lowers, config.upper) = (vec![inputs.clone()], Some(upper));
/// let config = config.checked()?.as_written()?;
///
/// let changes = ChangeSet::open(&config)?.list()?;
/// assert_eq!((changes[0].kind, changes[0].path.to_str()), (ChangeKind::Added, Some("out")));
///
/// let overlay = Overlay::open(&config)?;
/// assert_eq!(overlay.apply()?, changes);
/// assert_eq!(fs::read(inputs.join("out"))?, b"built");
/// assert_eq!(overlay.changes()?.list()?, []);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ChangeSet<'a> {
    before: Index,
    after: Index,
    /// How many of the topmost layers of `after` make the changes.
    top: usize,
    /// How many of the topmost layers of `before` are not in `after`.
    undone: usize,
    records: Records,
    /// The work folders of the sealed layers and the upper, which hold the originals.
    works: Vec<Handle>,
    /// Originals that count over those.
    originals: HashMap<PathBuf, Original>,
    /// Those that are compared.
    paths: Paths,
    /// An entry without a record was taken just now.
    is_fresh: bool,
    /// No rename is seen into or out of this directory.
    border: Option<PathBuf>,
    _hold: Option<Frozen<'a>>,
}

/// An entry of either tree.
#[derive(Clone)]
struct Seen {
    entry: Entry,
    metadata: Metadata,
}

impl Overlay {
    /// The changes so far. Requests that would add to them wait until the result is dropped.
    pub fn changes(&self) -> Result<ChangeSet<'_>> {
        let hold = self.tree.freezer.freeze_writes();
        Ok(ChangeSet { _hold: Some(hold), ..ChangeSet::of_tree(&self.tree)? })
    }
}

impl ChangeSet<'static> {
    /// Reads the layers of a [checked](Config::checked) configuration, and writes to none.
    pub fn open(config: &Config) -> Result<Self> {
        let mut rules = rules_for(config);
        if let (None, Some(upper)) = (rules.stat_override, &config.upper) {
            rules.stat_override = StatOverride::announced_by(upper)?;
        }
        let lowers = Index::open(&config.layers(), rules, DESCRIPTORS)?;
        check_layers(config)?;
        let open = |path: &Path| {
            let blame = |errno| Error::from(errno).during(format_args!("cannot open {path:?}"));
            Handle::open_root(path).map(Arc::new).map_err(blame)
        };
        let upper = config.upper.as_deref().map(open).transpose()?;
        let records = upper.as_ref().zip(config.work.as_deref());
        let records = match records.map(|(upper, work)| Records::read(upper, &*open(work)?)) {
            // The list needs them only for folders that changed on both sides. `apply` must read them.
            Some(Err(error)) if error.is(Errno::NOENT) || error.is(Errno::ACCESS) => None,
            other => other.transpose()?,
        };
        Self::of(upper, &lowers, records.unwrap_or_default())?.with_sealed(config)
    }

    /// Those of a tree that the caller has frozen.
    pub(crate) fn of_tree(tree: &Tree) -> Result<Self> {
        let records = tree.upper().ok().map(|upper| {
            let read = || Records::read(upper.root(), upper.work_parent());
            upper.as_owner(&[Object::Open(upper.root())], read)
        });
        let upper = tree.upper().ok().map(|upper| upper.root().clone());
        Self::of(upper, &tree.index, records.transpose()?.unwrap_or_default())
    }

    fn of(upper: Option<Arc<Handle>>, lowers: &Index, records: Records) -> Result<Self> {
        let sealed = lowers.sealed_layers();
        Ok(Self {
            top: upper.iter().len() + sealed,
            undone: 0,
            before: lowers.restacked(None, sealed)?,
            after: lowers.restacked(upper, 0)?,
            records,
            works: Vec::new(),
            originals: HashMap::new(),
            paths: Paths::all(),
            is_fresh: false,
            border: None,
            _hold: None,
        })
    }
}

impl ChangeSet<'_> {
    /// Makes [`list`](Self::list) show a move into or out of the directory `inner` as a deletion
    /// and an addition.
    #[must_use]
    pub fn with_border(self, inner: Option<&Path>) -> Self {
        let border = inner.filter(|inner| !inner.as_os_str().is_empty()).map(Into::into);
        Self { border, ..self }
    }

    /// Leaves out of [`list`](Self::list) what is not at or beneath one of `paths`.
    #[must_use]
    pub fn with_paths(self, paths: Paths) -> Self {
        Self { paths, ..self }
    }

    pub(crate) fn records(&self) -> &Records {
        &self.records
    }

    /// The changes, sorted by path. A file that was copied up but is as it was is none.
    pub fn list(&self) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        for pair in self.without_bystanders(self.pairs_with_renames()?) {
            let is_dir =
                pair.new.as_ref().or(pair.old.as_ref()).is_some_and(|seen| seen.metadata.is_dir());
            let difference = match (&pair.old, &pair.new) {
                (Some(old), Some(new)) => {
                    self.change_of(&pair, old, new).map_err(|error| pair.blame(error))?
                }
                (Some(_), None) => Some(ChangeKind::Deleted),
                (None, _) => Some(ChangeKind::Added),
            };
            let held = match (&pair.old, &pair.new) {
                (Some(old), None) => self.count_held(old).map_err(|error| pair.blame(error))?,
                _ => 0,
            };
            let Pair { path, old_path, renamed, old, .. } = pair;
            let from = (old.is_some() && old_path != path).then_some(old_path);
            let path = if path.as_os_str().is_empty() { ".".into() } else { path };
            for kind in renamed.then_some(ChangeKind::Renamed).into_iter().chain(difference) {
                changes.push(Change { path: path.clone(), from: from.clone(), is_dir, kind, held });
            }
        }
        changes.sort_unstable_by(|a, b| (&a.path, a.kind).cmp(&(&b.path, b.kind)));
        Ok(changes)
    }

    /// Of the directories above the chosen paths, it keeps only the new ones that a change needs.
    fn without_bystanders(&self, mut pairs: Vec<Pair>) -> Vec<Pair> {
        let is_chosen = |pair: &Pair| self.paths.relation(&pair.path) == Relation::Within;
        let (mut chosen, above): (Vec<_>, Vec<_>) = pairs.drain(..).partition(is_chosen);
        for pair in above {
            let is_new =
                walk::directory(&pair.old).is_none() && walk::directory(&pair.new).is_some();
            if is_new && chosen.iter().any(|other| other.path.starts_with(&pair.path)) {
                chosen.push(pair);
            }
        }
        chosen
    }

    fn count_held(&self, top: &Seen) -> Result<u64> {
        let (mut count, mut pending) = (0, vec![top.entry.clone()]);
        while let Some(dir) = pending.pop().filter(Entry::is_dir) {
            let counted = self.before.names(&dir, 0).and_then(|mut names| {
                names.try_for_each(|(_, name)| {
                    if let Some((entry, _)) = self.before.lookup(&dir, name)? {
                        count += 1;
                        pending.extend(entry.is_dir().then_some(entry));
                    }
                    Ok(())
                })
            });
            counted.or_else(|error| if error.is_refusal() { Ok(()) } else { Err(error) })?;
        }
        Ok(count)
    }

    /// The attributes of the entry at `path` on one side, if it has one.
    pub fn metadata(&self, side: Side, path: &Path) -> Result<Option<Metadata>> {
        Ok(self.tree(side).resolve(path)?.map(|(_, metadata)| metadata))
    }

    /// The sorted names in the directory at `path` on one side.
    pub fn names(&self, side: Side, path: &Path) -> Result<Vec<OsString>> {
        let index = self.tree(side);
        let (dir, _) = index.resolve(path)?.ok_or(Errno::NOENT)?;
        let mut names = Vec::new();
        for (_, name) in index.names(&dir, 0)? {
            names.extend(index.lookup(&dir, name)?.map(|_| name.to_owned()));
        }
        Ok(names)
    }

    /// Up to `limit` bytes of the regular file, or the target of the symlink, at `path` on one side.
    pub fn read(&self, side: Side, path: &Path, limit: usize) -> Result<Vec<u8>> {
        let index = self.tree(side);
        let (entry, metadata) = index.resolve(path)?.ok_or(Errno::NOENT)?;
        match metadata.kind {
            FileKind::Symlink => Ok(index.read_link(&entry)?.into_encoded_bytes()),
            FileKind::File => {
                read_start(&index.open_data(&entry)?, metadata.size.min(limit as u64) as usize)
            }
            _ => Err(Errno::INVAL.into()),
        }
    }

    #[doc(hidden)]
    pub fn tree(&self, side: Side) -> &Index {
        match side {
            Side::Before => &self.before,
            Side::After => &self.after,
        }
    }
}

fn read_start(contents: &Contents, length: usize) -> Result<Vec<u8>> {
    let mut data = vec![0; length];
    let length = contents.read_at(&mut data, 0)?;
    data.truncate(length);
    Ok(data)
}

impl Seen {
    fn new((entry, metadata): (Entry, Metadata)) -> Self {
        Self { entry, metadata }
    }
}

fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.filesystem, a.ino) == (b.filesystem, b.ino)
}
