//! Telling the kernel what has gone stale.
//!
//! To drop pages or a name, the kernel takes locks that a request under way may hold. Live lowers
//! go stale during requests, so there threads of their own tell the kernel.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux starts the threads"))]

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use parking_lot::{Condvar, Mutex, MutexGuard};
use plyfs_overlay::{Config, NodeId, Overlay, PORTABLE, Stale};

use super::backlog::is_draining;
use crate::handlers::KernelCache;
use crate::workers::Workers;

/// The longest that a request waits for an invalidation, which may be waiting for that request.
const PATIENCE: Duration = Duration::from_millis(20);
/// The time for a thread to begin one, also on a busy machine. A `READ` must not be repeated before.
const TIME_TO_BEGIN: Duration = Duration::from_millis(60);
/// No `READ` is under way for longer than this before it is answered.
const LONGEST_READ: Duration = Duration::from_secs(1);
/// The time for the kernel to repeat a `READ` and get its answer.
const RETRY: Duration = Duration::from_millis(80);

fn invalidate(notifier: &Notifier, id: NodeId, stale: Stale<'_>) {
    let ino = INodeNo(id.0);
    let dropped = match stale {
        // From a negative offset on, no cached page is dropped.
        Stale::Attributes => notifier.inval_inode(ino, -1, 0),
        Stale::Listing | Stale::Data => notifier.inval_inode(ino, 0, 0),
        Stale::Name(name) => notifier.inval_entry(ino, name),
        // It may have been found since, and be a working directory or a mountpoint by now.
        Stale::Absence(name) => {
            notifier.expire_entry(ino, name).or_else(|_| notifier.inval_entry(ino, name))
        }
    };
    if let Err(error) = dropped {
        tracing::debug!("cannot drop the kernel's cache of node {}: {error}", id.0);
    }
}

pub(super) struct Invalidations {
    /// Set once mounted.
    notifier: OnceLock<Notifier>,
    is_live: bool,
    /// Weak, since they hold the overlay, which holds this.
    workers: OnceLock<Weak<Workers>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The files whose pages are to be dropped, and from when on.
    files: HashMap<NodeId, Instant>,
    /// The one whose pages are being dropped.
    dropping: Option<NodeId>,
    /// With whether only the name's absence is stale.
    names: HashSet<(NodeId, OsString, bool)>,
    is_dropping_names: bool,
    recent: HashMap<NodeId, Recent>,
    is_stopped: bool,
}

/// A file that was invalidated lately.
struct Recent {
    time: Instant,
    /// A `READ` from before that may still be unanswered.
    may_overlap: bool,
    /// Until then further invalidations wait, for a short answer to reach the kernel.
    quiet_until: Instant,
    /// The `READ`s that were failed meanwhile.
    failed: Vec<Range<u64>>,
}

impl Recent {
    fn end(&self) -> Instant {
        self.time.max(self.quiet_until) + LONGEST_READ
    }
}

impl State {
    fn note(&mut self, id: NodeId, now: Instant) {
        let failed = Vec::new();
        self.recent.insert(id, Recent { time: now, may_overlap: true, quiet_until: now, failed });
    }

    fn quiet_until(&self, id: NodeId, now: Instant) -> Option<Instant> {
        self.recent.get(&id).map(|file| file.quiet_until).filter(|&until| until > now)
    }
}

impl Invalidations {
    pub(super) fn new(config: &Config) -> Arc<Self> {
        let (notifier, workers, state, changed) = Default::default();
        // The portable mode has the kernel keep nothing for long, and starts no threads.
        Arc::new(Self {
            notifier,
            is_live: config.live_lowers && !PORTABLE,
            workers,
            state,
            changed,
        })
    }

    /// From here on the kernel hears what goes stale in `overlay`, if it can use that.
    pub(super) fn connect(self: &Arc<Self>, overlay: &Overlay, notifier: Notifier) {
        let this = self.clone();
        self.notifier.get_or_init(|| notifier.clone());
        if !PORTABLE || crate::sys::PORTABLE_NOTIFIES {
            overlay.observe(move |id, stale| this.add(&notifier, id, stale));
        }
    }

    /// Keeps what `workers` push from arriving after it has gone stale.
    pub(super) fn heed(&self, workers: &Arc<Workers>) {
        self.workers.get_or_init(|| Arc::downgrade(workers));
    }

    fn add(&self, notifier: &Notifier, id: NodeId, stale: Stale<'_>) {
        if !self.is_live && stale == Stale::Data {
            return self.drop_data(notifier, id);
        } else if !self.is_live || stale == Stale::Listing {
            return invalidate(notifier, id, stale);
        }
        let (mut state, now) = (self.state.lock(), Instant::now());
        match stale {
            Stale::Name(name) => _ = state.names.insert((id, name.into(), false)),
            Stale::Absence(name) => _ = state.names.insert((id, name.into(), true)),
            _ => match state.quiet_until(id, now) {
                Some(until) => _ = state.files.entry(id).or_insert(until),
                None => {
                    invalidate(notifier, id, Stale::Attributes);
                    state.note(id, now);
                    state.files.extend((stale == Stale::Data).then_some((id, now)));
                }
            },
        }
        self.changed.notify_all();
    }

    fn drop_data(&self, notifier: &Notifier, id: NodeId) {
        self.end_push(id);
        invalidate(notifier, id, Stale::Data);
    }

    fn end_push(&self, id: NodeId) {
        self.workers.get().and_then(Weak::upgrade).inspect(|workers| workers.end_push(id));
    }

    /// Returns whether the pages that are due to be dropped have been.
    fn wait_for(&self, state: &mut MutexGuard<'_, State>, id: NodeId, most: Duration) -> bool {
        let is_due = |state: &mut State| {
            let is_queued = state.files.get(&id).is_some_and(|&from| from <= Instant::now());
            is_queued || state.dropping == Some(id)
        };
        !self.changed.wait_while_for(state, is_due, most).timed_out()
    }

    /// Waits until the kernel has heard all that has gone stale so far.
    pub(super) fn wait_until_told(&self) {
        let has_news = |state: &mut State| {
            !(state.files.is_empty() && state.names.is_empty())
                || state.dropping.is_some()
                || state.is_dropping_names
        };
        // Real files that never rest would otherwise keep it waiting for ever.
        self.changed.wait_while_for(&mut self.state.lock(), has_news, LONGEST_READ);
    }

    /// Follows the lowers of `overlay` for as long as `session` runs.
    #[cfg(target_os = "linux")]
    pub(super) fn during(
        &self,
        overlay: &Overlay,
        session: impl FnOnce() -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        let Some(notifier) = self.notifier.get().filter(|_| self.is_live) else { return session() };
        let named = |name: &str| std::thread::Builder::new().name(name.into());
        let follow = || {
            if let Err(error) = overlay.follow_lowers() {
                tracing::error!("changes to the real files may show late from now on: {error}");
            }
        };
        std::thread::scope(|scope| {
            let outcome = (named("watcher").spawn_scoped(scope, follow))
                .and_then(|_| {
                    named("pages").spawn_scoped(scope, || self.drop_stale_pages(notifier))
                })
                .and_then(|_| named("names").spawn_scoped(scope, || self.drop_names(notifier)))
                .and_then(|_| session());
            overlay.stop_following();
            self.state.lock().is_stopped = true;
            self.changed.notify_all();
            outcome
        })
    }

    #[cfg(target_os = "linux")]
    fn drop_names(&self, notifier: &Notifier) {
        let mut state = self.state.lock();
        while !state.is_stopped {
            let names = std::mem::take(&mut state.names);
            state.is_dropping_names = !names.is_empty();
            if names.is_empty() {
                self.changed.notify_all();
                self.changed.wait(&mut state);
            }
            for (dir, name, is_absence) in names {
                let stale = if is_absence { Stale::Absence(&name) } else { Stale::Name(&name) };
                MutexGuard::unlocked(&mut state, || invalidate(notifier, dir, stale));
            }
        }
    }

    /// Apart from the names, which wait for lookups that may be waiting for this.
    #[cfg(target_os = "linux")]
    fn drop_stale_pages(&self, notifier: &Notifier) {
        let mut state = self.state.lock();
        while !state.is_stopped {
            let now = Instant::now();
            let due =
                state.files.iter().find(|(_, from)| **from <= now).map(|(id, from)| (*id, *from));
            if let Some((id, from)) = due {
                match state.recent.get(&id).filter(|file| file.quiet_until > now) {
                    Some(&Recent { time, quiet_until, .. }) if from > time => {
                        state.files.insert(id, quiet_until);
                        continue;
                    }
                    // It is the one that the failed `READ` waits for.
                    Some(_) => {}
                    None => state.note(id, now),
                }
                state.files.remove(&id);
                state.dropping = Some(id);
                MutexGuard::unlocked(&mut state, || self.drop_data(notifier, id));
                state.dropping = None;
                self.changed.notify_all();
            } else {
                state.recent.retain(|_, file| file.end() > now);
                match state.files.values().min().copied() {
                    Some(next) => _ = self.changed.wait_until(&mut state, next),
                    None => self.changed.wait(&mut state),
                }
            }
        }
    }
}

impl KernelCache for Invalidations {
    fn settle(&self, id: NodeId) {
        let state = self.is_live.then(|| self.state.lock());
        if let Some(mut state) = state
            && self.wait_for(&mut state, id, PATIENCE)
            && let Some(file) = state.recent.get_mut(&id)
        {
            file.may_overlap = false;
        }
    }

    /// A short answer tells the kernel where the file ends, unless the file was invalidated, or another
    /// short answer came, since the request was made. Then programs would read zeros up to its old
    /// size. The kernel repeats a failed read-ahead, one page at a time.
    fn spoils_short_read(&self, id: NodeId, range: Range<u64>) -> bool {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let Some(file) = state.recent.get_mut(&id).filter(|file| file.end() > now) else {
            return false;
        };
        file.quiet_until = now + TIME_TO_BEGIN + RETRY;
        let is_repeat = file.failed.iter().any(|failed| failed.contains(&range.start));
        let spoils = std::mem::take(&mut file.may_overlap) || !file.failed.is_empty() && !is_repeat;
        if spoils {
            file.failed.push(range);
            self.wait_for(&mut state, id, TIME_TO_BEGIN);
        }
        // One that has not begun by now must not meet the answer.
        state.files.entry(id).and_modify(|from| *from = Instant::now() + RETRY);
        spoils
    }

    /// Dropping its pages makes Linux send them. Only the worker at a backlog may wait for that.
    fn flush(&self, id: NodeId, range: Range<u64>) -> std::io::Result<()> {
        if cfg!(target_os = "linux") && is_draining() { self.drop_pages(id, range) } else { Ok(()) }
    }

    fn drop_pages(&self, id: NodeId, range: Range<u64>) -> std::io::Result<()> {
        let Some(notifier) = self.notifier.get().filter(|_| !range.is_empty()) else {
            return Ok(());
        };
        self.end_push(id);
        // A length of 0 stands for all the rest.
        let length = if range.end == u64::MAX { 0 } else { range.end - range.start };
        notifier.inval_inode(INodeNo(id.0), range.start as i64, length as i64)
    }
}
