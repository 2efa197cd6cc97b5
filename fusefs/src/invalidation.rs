//! Telling the kernel what has gone stale.
//!
//! To drop pages or a name, the kernel takes locks that a request under way may hold. Live lowers
//! go stale during requests, so there a thread of its own tells the kernel.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use parking_lot::{Condvar, Mutex, MutexGuard};
use plyfs_overlay::{Config, NodeId, Overlay, PORTABLE, Stale};

/// The longest that a request waits for an invalidation, which may be waiting for that request.
const PATIENCE: Duration = Duration::from_millis(20);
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

pub(crate) struct Invalidations {
    /// Set once mounted, where the kernel takes notifications.
    notifier: OnceLock<Notifier>,
    pub(crate) is_live: bool,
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
    /// When files were last invalidated, until the kernel asks for their attributes.
    invalidated: HashMap<NodeId, Instant>,
    /// Until when files are left alone for a repeated `READ`.
    retrying: HashMap<NodeId, Instant>,
    is_stopped: bool,
}

impl Invalidations {
    pub(crate) fn new(config: &Config) -> Arc<Self> {
        let (notifier, state, changed) = Default::default();
        // The portable mode has the kernel keep nothing for long, and starts no threads.
        Arc::new(Self { notifier, is_live: config.live_lowers && !PORTABLE, state, changed })
    }

    /// From here on the kernel hears what goes stale in `overlay`.
    pub(crate) fn connect(self: &Arc<Self>, overlay: &Overlay, notifier: Notifier) {
        let this = self.clone();
        self.notifier.get_or_init(|| notifier.clone());
        overlay.observe(move |id, stale| this.add(&notifier, id, stale));
    }

    fn add(&self, notifier: &Notifier, id: NodeId, stale: Stale<'_>) {
        if !self.is_live || stale == Stale::Listing {
            return invalidate(notifier, id, stale);
        }
        let (mut state, now) = (self.state.lock(), Instant::now());
        match stale {
            Stale::Name(name) => _ = state.names.insert((id, name.into(), false)),
            Stale::Absence(name) => _ = state.names.insert((id, name.into(), true)),
            _ => match state.retrying.get(&id).copied().filter(|&until| until > now) {
                Some(until) => _ = state.files.entry(id).or_insert(until),
                None => {
                    invalidate(notifier, id, Stale::Attributes);
                    state.invalidated.insert(id, now);
                    state.files.extend((stale == Stale::Data).then_some((id, now)));
                }
            },
        }
        self.changed.notify_all();
    }

    /// Comes before the attributes of `id` are sent, so that who opens it finds no old pages.
    pub(crate) fn settle(&self, id: NodeId) {
        let state = self.is_live.then(|| self.state.lock());
        if let Some(mut state) = state
            && self.wait_for(&mut state, id)
        {
            state.invalidated.remove(&id);
        }
    }

    /// Whether a `READ` that came up short must be failed, so that the kernel repeats it.
    ///
    /// A short answer tells the kernel where the file ends, unless the file was invalidated since the
    /// request was made. Then programs would read zeros up to its old size.
    pub(crate) fn spoils_short_read(&self, id: NodeId) -> bool {
        let mut state = self.state.lock();
        if state.invalidated.remove(&id).is_none_or(|time| time.elapsed() > LONGEST_READ) {
            return false;
        }
        state.retrying.insert(id, Instant::now() + PATIENCE + RETRY);
        self.wait_for(&mut state, id);
        true
    }

    /// Returns whether the pages that are due to be dropped have been.
    fn wait_for(&self, state: &mut MutexGuard<'_, State>, id: NodeId) -> bool {
        let is_due = |state: &mut State| {
            let is_queued = state.files.get(&id).is_some_and(|&from| from <= Instant::now());
            is_queued || state.dropping == Some(id)
        };
        !self.changed.wait_while_for(state, is_due, PATIENCE).timed_out()
    }

    /// Follows the lowers of `overlay` for as long as `session` runs.
    #[cfg(target_os = "linux")]
    pub(crate) fn during(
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
                .and_then(|_| named("invalidator").spawn_scoped(scope, || self.send(notifier)))
                .and_then(|_| session());
            overlay.stop_following();
            self.state.lock().is_stopped = true;
            self.changed.notify_all();
            outcome
        })
    }

    #[cfg(target_os = "linux")]
    fn send(&self, notifier: &Notifier) {
        let mut state = self.state.lock();
        while !state.is_stopped {
            let now = Instant::now();
            let due = state.files.iter().find(|(_, from)| **from <= now).map(|(id, _)| *id);
            if let Some(id) = due {
                state.files.remove(&id);
                if state.retrying.get(&id).is_none_or(|&until| until <= now) {
                    state.invalidated.insert(id, now);
                }
                state.dropping = Some(id);
                MutexGuard::unlocked(&mut state, || invalidate(notifier, id, Stale::Data));
                state.dropping = None;
                self.changed.notify_all();
            } else if let Some(first) = state.names.iter().next().cloned() {
                state.names.remove(&first);
                let (dir, name, is_absence) = first;
                let stale = if is_absence { Stale::Absence(&name) } else { Stale::Name(&name) };
                MutexGuard::unlocked(&mut state, || invalidate(notifier, dir, stale));
            } else {
                state.invalidated.retain(|_, time| now - *time <= LONGEST_READ);
                state.retrying.retain(|_, until| *until > now);
                match state.files.values().min().copied() {
                    Some(next) => _ = self.changed.wait_until(&mut state, next),
                    None => self.changed.wait(&mut state),
                }
            }
        }
    }
}
