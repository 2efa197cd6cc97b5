//! Stamping each lower entry as the engine first takes it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use plyfs_host::{Handle, Object};
use plyfs_layer_index::{Entry, Error, Metadata, Result, Timestamp};
use rustix::io::Errno;

use super::binding::Binding;
use super::log::{Log, Record};
use super::stamp::{Base, Stamp, has_changed, hash};
use super::{originals, root_records, unless_full};
use crate::inode::Node;
use crate::options::Config;
use crate::sys;
use crate::tree::{Dir, Tree};
use crate::upper::Upper;

/// Past this, every file counts as read.
const MOST_READS: usize = 200_000;

pub(crate) struct Recorder {
    /// The paths of the lower folders.
    lowers: Vec<PathBuf>,
    /// The topmost of them, outside the read-only view that the index has of it.
    top: Option<Handle>,
    refreshed: Mutex<Timestamp>,
    crosses_mounts: bool,
    is_on: bool,
    keeps_originals: bool,
    state: Mutex<State>,
    /// Where the lowers may change: when each file was last read, by the hash of its path.
    reads: Option<Mutex<HashMap<u64, Timestamp>>>,
}

struct State {
    /// The view shows nothing older than the lowers had at this time.
    since: Timestamp,
    /// Opened for the first stamp.
    log: Option<Arc<Log>>,
}

/// What covers a lower entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cover {
    /// A copy with all of its data.
    WholeCopy,
    Other,
}

impl Recorder {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let open =
            if config.crosses_mounts { Handle::open_root_crossing } else { Handle::open_root };
        let top = config.lowers.first().filter(|_| config.upper.is_some() && config.work.is_some());
        let refreshed = Timestamp::now().into();
        let is_on = !config.discards && !config.lowers.is_empty();
        let is_live = is_on && config.live_lowers;
        let since = if is_live { sys::starting_time() } else { Timestamp::now() };
        Ok(Self {
            lowers: config.lowers.clone(),
            top: top.map(|top| open(top)).transpose()?,
            refreshed,
            crosses_mounts: config.crosses_mounts,
            is_on,
            keeps_originals: config.keeps_originals,
            state: Mutex::new(State { since, log: None }),
            reads: is_live.then(Mutex::default),
        })
    }

    pub(crate) fn lowers(&self) -> &[PathBuf] {
        &self.lowers
    }

    /// The folder that an apply changes.
    pub(crate) fn top_lower(&self) -> Result<&Handle> {
        let why = "there is no lower folder to apply to, and an image cannot change; use commit";
        self.top.as_ref().ok_or_else(|| Error::because(Errno::INVAL, why))
    }

    /// When the lowers were opened or last refreshed.
    pub(crate) fn refreshed(&self) -> Timestamp {
        *self.refreshed.lock()
    }

    pub(crate) fn note_refresh(&self, time: Timestamp) {
        *self.refreshed.lock() = time;
    }

    /// No program that is to change the view has seen it before now.
    pub(crate) fn begin_anew(&self) {
        let now = sys::starting_time();
        self.state.lock().since = now;
    }

    /// The client is about to read the data of `lower`.
    pub(crate) fn note_read(&self, lower: &Entry) -> Result<()> {
        if self.reads.is_some() && !lower.is_sealed() {
            self.note_seen(&lower.path()?);
        }
        Ok(())
    }

    /// The client has what the lowers have at `path`, which starts with a `/`.
    pub(crate) fn note_seen(&self, path: &Path) {
        let Some(reads) = &self.reads else { return };
        let (key, mut reads) = (hash(path.as_os_str().as_bytes()), reads.lock());
        if reads.len() < MOST_READS || reads.contains_key(&key) {
            reads.insert(key, Timestamp::now());
        }
    }

    /// `lower` is about to be covered by a copy, under every name of `node`.
    pub(crate) fn stamp_copy(
        &self,
        tree: &Tree,
        node: &Node,
        lower: &Entry,
        now: &Metadata,
        cover: Cover,
    ) -> Result<()> {
        self.keep_original(tree, lower)?;
        let places = node.state().places.clone();
        if !self.takes(lower) || places.len() < 2 {
            return self.stamp(tree, lower, now, cover);
        }
        let base = self.base_of(tree, lower, now, cover)?;
        for place in places.iter() {
            let Some(dir) = place.parent.state().lower().cloned() else { continue };
            self.record(tree, &dir.path()?.join(&*place.name), base)?;
        }
        Ok(())
    }

    /// A sealed layer has its own records of what it covers.
    fn takes(&self, lower: &Entry) -> bool {
        self.is_on && !lower.is_sealed()
    }

    /// `lower` is about to be covered by a file that may stem from it.
    pub(crate) fn keep_original(&self, tree: &Tree, lower: &Entry) -> Result<()> {
        if !self.keeps_originals || !self.takes(lower) || lower.is_dir() {
            return Ok(());
        }
        let stamp = match tree.index.metadata(lower) {
            Err(error) if error.is(Errno::STALE) || error.is(Errno::NOENT) => return Ok(()),
            now => Stamp::of(&tree.index, lower, &now?)?,
        };
        match originals::is_wanted(&stamp) {
            true => originals::take(tree.upper()?.work_parent(), (&tree.index, lower), &stamp),
            false => Ok(()),
        }
    }

    /// `lower` is about to be covered.
    fn stamp(&self, tree: &Tree, lower: &Entry, now: &Metadata, cover: Cover) -> Result<()> {
        if !self.takes(lower) {
            return Ok(());
        }
        self.record(tree, &lower.path()?, self.base_of(tree, lower, now, cover)?)
    }

    fn base_of(&self, tree: &Tree, lower: &Entry, now: &Metadata, cover: Cover) -> Result<Base> {
        Ok(match !now.is_dir() && self.is_overtaken(&lower.path()?, now, cover) {
            true => Base::Overtaken,
            false => Base::Was(Stamp::of(&tree.index, lower, now)?),
        })
    }

    /// `node` is about to lose its name.
    pub(crate) fn stamp_removal(&self, tree: &Tree, node: &Node) -> Result<()> {
        let is_taken = |lower: &Entry| self.takes(lower) && !node.has_upper();
        let Some(lower) = node.visible_lower().filter(is_taken) else { return Ok(()) };
        // A file's `ctime` vouches for a stored owner too, which saves a call to look for one.
        let now = match node.is_dir() || tree.index.rules().stat_override.is_some() {
            true => tree.index.metadata(&lower),
            false => tree.index.raw_metadata(&lower),
        };
        match now {
            Err(error) if error.is(Errno::STALE) || error.is(Errno::NOENT) => {
                self.record(tree, &lower.path()?, Base::Absent)
            }
            now => self.stamp(tree, &lower, &now?, Cover::Other),
        }
    }

    /// `name`, which no layer has, is about to be given out.
    pub(crate) fn stamp_new(&self, tree: &Tree, dir: &Dir<'_>, name: &OsStr) -> Result<()> {
        match dir.lower.as_ref().filter(|_| self.is_on) {
            Some(lower) => self.record(tree, &lower.path()?.join(name), Base::Absent),
            None => Ok(()),
        }
    }

    /// Whether what is about to cover a file may stem from an older version of it.
    fn is_overtaken(&self, path: &Path, now: &Metadata, cover: Cover) -> bool {
        let since = self.state.lock().since;
        let Some(reads) = &self.reads else {
            return has_changed(now, since.max(self.refreshed()));
        };
        has_changed(now, since) && {
            let reads = reads.lock();
            match reads.get(&hash(path.as_os_str().as_bytes())) {
                Some(&read) => has_changed(now, read),
                None => cover == Cover::Other || reads.len() >= MOST_READS,
            }
        }
    }

    fn record(&self, tree: &Tree, path: &Path, base: Base) -> Result<()> {
        let record = Record::Took(path.strip_prefix("/").unwrap_or(path), base);
        unless_full(self.served_log(tree).and_then(|log| log.add([record])))
    }

    fn served_log(&self, tree: &Tree) -> Result<Arc<Log>> {
        let mut state = self.state.lock();
        if let Some(log) = &state.log {
            return Ok(log.clone());
        }
        let log = self.open_log(tree.upper()?)?;
        log.add([Record::Served(state.since)])?;
        Ok(state.log.insert(log.into()).clone())
    }

    pub(crate) fn open_log(&self, upper: &Upper) -> Result<Log> {
        let (binding, place) = (self.binding()?, (&**upper.root(), upper.work_parent()));
        let open = || Log::open(place, &binding, upper.rules().namespace);
        upper.as_owner(&[Object::Open(upper.root())], open)
    }

    /// What would tie the upper layer to the top lower folder.
    pub(crate) fn binding(&self) -> Result<Binding> {
        Binding::to(self.top_lower()?, &self.lowers[0], self.crosses_mounts)
    }

    /// The upper layer has just been applied.
    pub(crate) fn restart_records(&self, upper: &Upper) -> Result<()> {
        self.state.lock().since = Timestamp::now();
        self.begin_next_log(upper)
    }

    /// The upper layer has just been emptied.
    pub(crate) fn begin_next_log(&self, upper: &Upper) -> Result<()> {
        // Entries without a record are judged by the age of the whiteout that hides them.
        upper.work().renew_whiteout();
        self.state.lock().log = None;
        let (binding, root) = (self.binding()?, &**upper.root());
        let records = root_records(self.top_lower()?, root, upper.rules())?;
        let restart =
            || Log::restart((root, upper.work_parent()), &binding, upper.rules().namespace);
        unless_full(upper.as_owner(&[Object::Open(root)], restart).and_then(|log| log.add(records)))
    }
}
