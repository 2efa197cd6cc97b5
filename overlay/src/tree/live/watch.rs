//! Learning of changes to the lower folders.
//!
//! A directory is watched from the first look into it. Where it cannot be, the client keeps what it
//! is told for a short time, and each new question compares versions.

use std::ffi::{OsStr, OsString};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use plyfs_layer_index::{Entry, Result, Version};
use smallvec::SmallVec;

use super::rebind::Evidence;
use crate::inode::{Node, NodeId, Watch};
use crate::sys::{Event, Watcher, catch_panic};
use crate::tree::Tree;
use crate::tree::stale::Stale;

const UNWATCHED_TIMEOUT: Duration = Duration::from_secs(1);
/// An answer that is on its way to the client is out of reach of an invalidation, so each change is
/// looked at again after this time.
const SECOND_LOOK: Duration = Duration::from_millis(50);
/// The longest that a request waits for another thread to catch up.
const PATIENCE: Duration = Duration::from_millis(100);
/// After so many rounds between two second looks, events are gathered for a moment.
const BUSY_ROUNDS: u32 = 16;
const REST: Duration = Duration::from_millis(2);

/// By directory, the names in it and what is known of each.
type Changes = HashMap<i32, HashMap<OsString, Evidence>>;

pub(super) struct Watches {
    watcher: Option<Watcher>,
    /// A folder that is mounted in several places has a node for each.
    dirs: Mutex<HashMap<i32, SmallVec<[Weak<Node>; 1]>>>,
    /// What waits for its second look. Held while events are acted on.
    recent: Mutex<Changes>,
    any_unwatched: AtomicBool,
    is_stopped: AtomicBool,
}

impl Watches {
    pub(super) fn new() -> Self {
        let watcher = Watcher::new()
            .inspect_err(|errno| tracing::debug!("cannot watch the lower folders: {errno}"));
        let (dirs, recent, any_unwatched, is_stopped) = Default::default();
        Self { watcher: watcher.ok(), dirs, recent, any_unwatched, is_stopped }
    }

    fn nodes(&self, watcher: &Watcher, watch: i32) -> Vec<Arc<Node>> {
        let mut dirs = self.dirs.lock();
        let nodes: Vec<_> =
            dirs.get(&watch).into_iter().flatten().filter_map(Weak::upgrade).collect();
        if nodes.is_empty() && dirs.remove(&watch).is_some() {
            watcher.remove(watch);
        }
        nodes
    }
}

fn is_unwatched(node: &Node) -> bool {
    node.directory().is_ok_and(|dir| matches!(*dir.watch.lock(), Watch::Unwatched(_)))
}

impl Tree {
    pub(crate) fn follow_lowers(&self) -> Result<()> {
        let Some((watches, watcher)) = self.watcher() else { return Ok(()) };
        let (mut waiting, mut due, mut rounds) = (Changes::default(), None::<Instant>, 0);
        while !watches.is_stopped.load(Relaxed) {
            watcher.wait(due.map(|due| due.saturating_duration_since(Instant::now())))?;
            let mut recent = watches.recent.lock();
            catch_panic(|| self.drain(watches, watcher, &mut recent))?;
            if due.is_none_or(|due| due <= Instant::now()) {
                let ripe = std::mem::replace(&mut waiting, std::mem::take(&mut *recent));
                let _request = self.freezer.start_read();
                self.act_on(watches, watcher, &ripe, Evidence::on_second_look);
                (due, rounds) = ((!waiting.is_empty()).then(|| Instant::now() + SECOND_LOOK), 0);
            }
            drop(recent);
            rounds += 1;
            if rounds > BUSY_ROUNDS {
                std::thread::sleep(REST);
            }
        }
        Ok(())
    }

    pub(crate) fn stop_following(&self) {
        if let Some((watches, watcher)) = self.watcher() {
            watches.is_stopped.store(true, Relaxed);
            watcher.wake();
        }
    }

    pub(crate) fn catch_up(&self) -> Result<()> {
        let Some((watches, watcher)) = self.watcher() else { return Ok(()) };
        let Some(mut recent) = watches.recent.try_lock_for(PATIENCE) else { return Ok(()) };
        let was_idle = recent.is_empty();
        self.drain(watches, watcher, &mut recent)?;
        if was_idle && !recent.is_empty() {
            watcher.wake();
        }
        Ok(())
    }

    /// Finds what has changed in the folders that are not watched, whatever the client still keeps.
    pub(crate) fn check_all_unwatched(&self) {
        if self.live.as_ref().is_some_and(|live| live.watches.any_unwatched.load(Relaxed)) {
            let _request = self.freezer.start_read();
            self.recheck_all_in(
                self.inodes.all().into_iter().filter(|it| is_unwatched(it)).collect(),
            );
        }
    }

    pub(crate) fn cache_limit(&self, id: NodeId) -> Option<Duration> {
        self.live.as_ref().filter(|live| live.watches.any_unwatched.load(Relaxed))?;
        let node = self.inodes.get(id).ok()?;
        node.lineage().take(2).any(|node| is_unwatched(&node)).then_some(UNWATCHED_TIMEOUT)
    }

    fn watcher(&self) -> Option<(&Watches, &Watcher)> {
        let watches = &self.live.as_ref()?.watches;
        Some((watches, watches.watcher.as_ref()?))
    }

    fn drain(&self, watches: &Watches, watcher: &Watcher, recent: &mut Changes) -> Result<()> {
        let (mut changes, mut has_lost_some) = (Changes::default(), false);
        let note = |changes: &mut Changes, watch, name: &OsStr, evidence: Evidence| {
            let known = changes.entry(watch).or_default().entry(name.into()).or_insert(evidence);
            *known = evidence.max(*known);
        };
        watcher.read(|event| match event {
            Event::Edited(watch, name) => note(&mut changes, watch, name, Evidence::Edited),
            Event::Renamed(watch, name) => note(&mut changes, watch, name, Evidence::Renamed),
            Event::Ended(watch) => drop(watches.dirs.lock().remove(&watch)),
            Event::Overflow => has_lost_some = true,
        })?;
        if changes.is_empty() && !has_lost_some {
            return Ok(());
        }
        let _request = self.freezer.start_read();
        if has_lost_some {
            let all = watches.dirs.lock().values().flatten().filter_map(Weak::upgrade).collect();
            self.recheck_all_in(all);
        }
        self.act_on(watches, watcher, &changes, |evidence| evidence);
        for (watch, names) in changes {
            names.into_iter().for_each(|(name, evidence)| note(recent, watch, &name, evidence));
        }
        Ok(())
    }

    fn act_on(
        &self,
        watches: &Watches,
        watcher: &Watcher,
        changes: &Changes,
        weigh: fn(Evidence) -> Evidence,
    ) {
        for (&watch, names) in changes {
            for dir in watches.nodes(watcher, watch) {
                if names.values().any(|&evidence| evidence == Evidence::Renamed) {
                    self.list_again(&dir);
                }
                for (name, &evidence) in names {
                    if name.is_empty() {
                        self.report(&dir, Stale::Attributes);
                    } else if dir.known_child(name).is_some() {
                        self.recheck(&dir, name, weigh(evidence));
                    } else if evidence == Evidence::Renamed {
                        self.report(&dir, Stale::Absence(name));
                    }
                }
            }
        }
    }

    /// Comes before each look into the directory `node`.
    pub(crate) fn watch(&self, node: &Arc<Node>) {
        let (Some(live), Ok(directory)) = (&self.live, node.directory()) else { return };
        if !matches!(*directory.watch.lock(), Watch::NotYet) {
            return;
        }
        let Some(lower) = node.visible_lower() else { return };
        let Err(error) = self.add_watches(node, &lower) else {
            *directory.watch.lock() = Watch::Watched;
            return;
        };
        tracing::debug!("cannot watch {:?}: {error}", node.path());
        live.watches.any_unwatched.store(true, Relaxed);
        let versions = self.folder_versions(&lower);
        *directory.watch.lock() = Watch::Unwatched(versions);
        // The client was given its attributes for ever, and asking for them is what checks it.
        self.report(node, Stale::Attributes);
    }

    fn add_watches(&self, node: &Arc<Node>, lower: &Entry) -> Result<()> {
        for folder in self.index.folders_of(lower)? {
            let (watches, watcher) = self.watcher().ok_or(rustix::io::Errno::NOTSUP)?;
            watcher.check_reach(&folder)?;
            // Locked first, so that no event finds the watch without its node.
            let mut dirs = watches.dirs.lock();
            let watch = watcher.add(&folder, dirs.len())?;
            let nodes = dirs.entry(watch).or_default();
            nodes.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(node));
            nodes.push(Arc::downgrade(node));
        }
        Ok(())
    }

    /// A folder that cannot be read has none, and whoever looks into it meets the error.
    fn folder_versions(&self, lower: &Entry) -> Vec<Version> {
        let folders = self.index.folders_of(lower).into_iter().flatten();
        folders.filter_map(|folder| Some(Version::from(&folder.metadata().ok()?))).collect()
    }

    /// Comes before an answer about `name` in `dir`. Returns whether `dir` is watched.
    pub(crate) fn check_name_unless_watched(&self, dir: &Arc<Node>, name: &OsStr) -> bool {
        let is_watched = !is_unwatched(dir);
        if !is_watched {
            self.check_listing_unless_watched(dir);
            self.recheck(dir, name, Evidence::None);
        }
        is_watched
    }

    /// Comes before an answer about the attributes of `node`.
    pub(crate) fn check_unless_watched(&self, node: &Arc<Node>) {
        if self.live.as_ref().is_some_and(|live| live.watches.any_unwatched.load(Relaxed)) {
            node.place().inspect(|at| _ = self.check_name_unless_watched(&at.parent, &at.name));
            self.check_listing_unless_watched(node);
        }
    }

    fn check_listing_unless_watched(&self, node: &Arc<Node>) {
        let lower = node.visible_lower();
        let (Some(lower), Ok(directory), true) = (lower, node.directory(), is_unwatched(node))
        else {
            return;
        };
        let now = self.folder_versions(&lower);
        let has_changed = match &mut *directory.watch.lock() {
            Watch::Unwatched(before) => std::mem::replace(before, now) != *before,
            _ => false,
        };
        if has_changed {
            self.list_again(node);
        }
    }
}
