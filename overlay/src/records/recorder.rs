//! Stamping each lower entry as the engine first takes it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use plyfs_layer_index::host::Object;
use plyfs_layer_index::{Entry, Metadata, Result, Timestamp};
use rustix::io::Errno;

use super::binding::Binding;
use super::log::{Log, Record};
use super::stamp::{Base, Stamp, has_changed, hash};
use super::{root_records, unless_full};
use crate::inode::Node;
use crate::options::Config;
use crate::overlay::Overlay;
use crate::sys;
use crate::tree::Dir;
use crate::upper::Upper;

/// Past this, every file counts as read.
const MOST_READS: usize = 200_000;

#[derive(Default)]
pub(crate) struct Recorder {
    /// The paths of the lower folders.
    pub(crate) lowers: Vec<PathBuf>,
    crosses_mounts: bool,
    is_on: bool,
    state: Mutex<State>,
    /// Where the lowers may change: when each file was last read, by the hash of its path.
    reads: Option<Mutex<HashMap<u64, Timestamp>>>,
}

#[derive(Default)]
struct State {
    /// The view shows nothing older than the lowers had at this time.
    since: Timestamp,
    /// Opened for the first stamp.
    log: Option<Arc<Log>>,
}

impl Recorder {
    pub(crate) fn new(config: &Config) -> Self {
        let is_on = !config.discards && !config.lowers.is_empty();
        let is_live = is_on && config.live_lowers;
        let since = if is_live { sys::starting_time() } else { Timestamp::now() };
        Self {
            lowers: config.lowers.clone(),
            crosses_mounts: config.crosses_mounts,
            is_on,
            state: Mutex::new(State { since, log: None }),
            reads: is_live.then(Mutex::default),
        }
    }
}

impl Overlay {
    /// The client is about to read the data of `lower`.
    pub(crate) fn note_read(&self, lower: &Entry) -> Result<()> {
        let Some(reads) = &self.recorder.reads else { return Ok(()) };
        let (key, mut reads) = (hash(lower.path()?.as_os_str().as_bytes()), reads.lock());
        if reads.len() < MOST_READS || reads.contains_key(&key) {
            reads.insert(key, Timestamp::now());
        }
        Ok(())
    }

    /// `lower` is about to be covered by a copy, under every name of `node`.
    pub(crate) fn stamp_copy(
        &self,
        node: &Node,
        lower: &Entry,
        now: &Metadata,
        keeps_data: bool,
    ) -> Result<()> {
        let places = node.state().places.clone();
        if !self.recorder.is_on || places.len() < 2 {
            return self.stamp(lower, now, keeps_data);
        }
        let base = self.base_of(lower, now, keeps_data)?;
        for place in places.iter() {
            let Some(dir) = place.parent.state().lower.clone() else { continue };
            self.record(&dir.path()?.join(&*place.name), base)?;
        }
        Ok(())
    }

    /// `lower` is about to be covered: by a copy that `keeps_data`, or by anything else.
    fn stamp(&self, lower: &Entry, now: &Metadata, keeps_data: bool) -> Result<()> {
        if !self.recorder.is_on {
            return Ok(());
        }
        self.record(&lower.path()?, self.base_of(lower, now, keeps_data)?)
    }

    fn base_of(&self, lower: &Entry, now: &Metadata, keeps_data: bool) -> Result<Base> {
        Ok(match !now.is_dir() && self.is_overtaken(&lower.path()?, now, keeps_data) {
            true => Base::Overtaken,
            false => Base::Was(Stamp::of(&self.index, lower, now)?),
        })
    }

    /// `node` is about to lose its name.
    pub(crate) fn stamp_removal(&self, node: &Node) -> Result<()> {
        let is_taken = self.recorder.is_on && !node.has_upper();
        let Some(lower) = node.state().visible_lower().filter(|_| is_taken) else { return Ok(()) };
        // A file's `ctime` vouches for a stored owner too, which saves a call to look for one.
        let now = match node.is_dir() || self.index.rules().stat_override.is_some() {
            true => self.index.metadata(&lower),
            false => self.index.raw_metadata(&lower),
        };
        match now {
            Err(error) if error.is(Errno::STALE) || error.is(Errno::NOENT) => {
                self.record(&lower.path()?, Base::Absent)
            }
            now => self.stamp(&lower, &now?, false),
        }
    }

    /// `name`, which no layer has, is about to be given out.
    pub(crate) fn stamp_new(&self, dir: &Dir<'_>, name: &OsStr) -> Result<()> {
        match dir.lower.as_ref().filter(|_| self.recorder.is_on) {
            Some(lower) => self.record(&lower.path()?.join(name), Base::Absent),
            None => Ok(()),
        }
    }

    /// Whether what is about to cover a file may stem from an older version of it.
    fn is_overtaken(&self, path: &Path, now: &Metadata, keeps_data: bool) -> bool {
        let since = self.recorder.state.lock().since;
        let Some(reads) = &self.recorder.reads else {
            return has_changed(now, since.max(*self.refreshed.lock()));
        };
        has_changed(now, since) && {
            let reads = reads.lock();
            match reads.get(&hash(path.as_os_str().as_bytes())) {
                Some(&read) => has_changed(now, read),
                None => !keeps_data || reads.len() >= MOST_READS,
            }
        }
    }

    fn record(&self, path: &Path, base: Base) -> Result<()> {
        let record = Record::Took(path.strip_prefix("/").unwrap_or(path), base);
        unless_full(self.served_log().and_then(|log| log.add([record])))
    }

    fn served_log(&self) -> Result<Arc<Log>> {
        let mut state = self.recorder.state.lock();
        if let Some(log) = &state.log {
            return Ok(log.clone());
        }
        let log = self.open_log(self.upper()?)?;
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
        let top = self.apply_target.as_ref().zip(self.recorder.lowers.first());
        let (lower, path) = top.ok_or(Errno::INVAL)?;
        Binding::to(lower, path, self.recorder.crosses_mounts)
    }

    /// The upper layer has just been emptied.
    pub(crate) fn restart_records(&self, upper: &Upper) -> Result<()> {
        // Entries without a record are judged by the age of the whiteout that hides them.
        upper.work().renew_whiteout();
        *self.recorder.state.lock() = State { since: Timestamp::now(), log: None };
        let (binding, root) = (self.binding()?, &**upper.root());
        let lower = self.apply_target.as_ref().ok_or(Errno::INVAL)?;
        let records = root_records(lower, root, upper.rules())?;
        let restart =
            || Log::restart((root, upper.work_parent()), &binding, upper.rules().namespace);
        unless_full(upper.as_owner(&[Object::Open(root)], restart).and_then(|log| log.add(records)))
    }
}
