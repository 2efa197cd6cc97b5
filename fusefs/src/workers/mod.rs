//! Which worker takes the next request.
//!
//! Most of a round trip is the waking of an idle core. So only one worker listens, and after a
//! reply it looks for the next request for a moment before it sleeps, unless it shares the caller's
//! core (see `reply`). The others are parked until requests queue up or one takes long.

mod lister;
mod next_files;
mod push;
mod readahead;
mod reply;
mod restat;

use std::cell::{Cell, OnceCell};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use fuser::Notifier;
use parking_lot::{Condvar, Mutex, MutexGuard};
use plyfs_overlay::{NodeId, Overlay, catch_panic};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::protocol::{Kind, Reply, Request};
use lister::Lister;
use readahead::ReadAhead;
use reply::Replier;
use restat::Restat;

/// How many requests can be slow at once before the rest must wait.
pub(crate) const WORKERS: usize = 16;
/// The kernel takes in one listing while the server makes the next.
const LISTERS: usize = 2;

/// How long a request may keep the others waiting before another worker is called.
const PATIENCE: Duration = Duration::from_millis(1);
/// About the cost of being woken, so that looking in vain at most doubles it.
const LONGEST_SPIN: Duration = Duration::from_micros(60);
/// A spin that overruns by this much lost its core, so others need the cores.
const PREEMPTED: Duration = Duration::from_micros(500);
const PAUSE_WHEN_BUSY: Duration = Duration::from_millis(50);
/// A `FORGET` that takes this long has waited for the disk, to free a deleted file's blocks.
const SLOW_FORGET: Duration = Duration::from_micros(80);
const MOST_SKIPPED: u32 = 64;

pub(crate) struct Workers {
    device: OnceLock<OwnedFd>,
    replier: Replier,
    readahead: ReadAhead,
    lister: Option<Arc<Lister>>,
    pub(crate) restat: Arc<Restat>,
    pool: Mutex<Pool>,
    parked: Condvar,
    supervisor: Condvar,
}

#[derive(Default)]
struct Pool {
    /// Workers that have had a request. Those neither busy nor parked are listening.
    members: usize,
    busy: usize,
    parked: usize,
    /// Parked workers that were called and have not woken yet.
    called: usize,
    begun: u64,
    supervisor_sleeps: bool,
    stopped: bool,
    forgetting_is_slow: bool,
    spin: Spin,
}

/// Spinning burns time, so it stops while it does not pay.
#[derive(Default)]
struct Spin {
    misses: u32,
    to_skip: u32,
    paused_until: Option<Instant>,
}

/// A worker that finds the session over leaves without a word, and the parked ones must follow.
struct Membership(Arc<Workers>);

thread_local! {
    static MEMBERSHIP: OnceCell<Membership> = const { OnceCell::new() };
    static FORGETTING_SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Pool {
    fn listening(&self) -> usize {
        self.members - self.busy - self.parked
    }
}

impl Spin {
    fn is_due(&mut self, now: Instant) -> bool {
        let skip = self.to_skip > 0;
        self.to_skip -= u32::from(skip);
        !skip && self.paused_until.is_none_or(|until| now >= until)
    }

    fn learn(&mut self, found: bool, start: Instant, end: Instant) {
        if end - start > LONGEST_SPIN + PREEMPTED {
            self.paused_until = Some(end + PAUSE_WHEN_BUSY);
        }
        self.misses = if found { 0 } else { self.misses.saturating_add(1) };
        self.to_skip = (2_u32.saturating_pow(self.misses.saturating_sub(2)) - 1).min(MOST_SKIPPED);
    }
}

impl Workers {
    /// Directories are listed ahead only if it is known where all callers see the mount.
    pub(crate) fn new(overlay: Arc<Overlay>, shown_at: Option<&Path>) -> io::Result<Self> {
        let (device, pool, parked, supervisor) = Default::default();
        Ok(Self {
            device,
            replier: Replier::new(),
            lister: shown_at.map(|mountpoint| Lister::new(overlay.clone(), mountpoint.into())),
            restat: Restat::new(overlay.clone()),
            readahead: ReadAhead::new(overlay)?,
            pool,
            parked,
            supervisor,
        })
    }

    /// Files are pushed only if there is a `notifier`.
    pub(crate) fn attach(&self, device: OwnedFd, notifier: Option<Notifier>) {
        self.device.get_or_init(|| device);
        notifier.into_iter().for_each(|notifier| self.readahead.pusher.connect(notifier));
    }

    /// If `request` is to wait for a listing, starts that and returns the means to wait.
    pub(crate) fn listing_before(&self, request: &Request) -> Option<impl FnOnce() + Send + use<>> {
        let lister = self.lister.as_ref().filter(|_| request.kind == Kind::GetAttr)?;
        let (dir, lister) = (lister.start_for(request)?, lister.clone());
        Some(move || lister.wait_for(dir))
    }

    /// Ends any push that the answer would make unsafe, and learns what the caller will need next.
    pub(crate) fn before_reply(
        &self,
        request: &Request,
        is_first_read: bool,
        reply: Option<&mut Reply>,
    ) -> io::Result<()> {
        self.restat.note(request);
        match request.kind {
            Kind::GetAttr => {}
            Kind::SetAttr => self.end_push(request.node),
            _ => self.readahead.pusher.interrupt(request.node)?,
        }
        match (request.kind, reply, &self.lister) {
            (Kind::Lookup, Some(Reply::Entry(found)), Some(lister)) => {
                lister.note_lookup(request, found)
            }
            (Kind::Read, _, lister) if is_first_read => {
                lister.iter().for_each(|lister| lister.note_read());
                self.readahead.note_read(request.node);
            }
            (_, Some(Reply::Listed { is_at_end: true }), _) => {
                self.readahead.note_listing(request.node)
            }
            _ => {}
        }
        Ok(())
    }

    /// Waits until `id` is not being pushed. None of its pages may be locked.
    pub(crate) fn end_push(&self, id: NodeId) {
        self.readahead.pusher.wait_for(id);
    }

    /// Runs `session`, whose workers call [`begin`](Self::begin) and [`end`](Self::end).
    pub(crate) fn supervise(&self, session: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let named = |name: &str| thread::Builder::new().name(name.into());
        thread::scope(|scope| {
            let outcome = named("supervisor")
                .spawn_scoped(scope, || restart_on_panic(|| self.relieve_slow_workers()))
                .and_then(|_| {
                    named("reply").spawn_scoped(scope, || restart_on_panic(|| self.replier.run()))
                })
                .and_then(|_| {
                    named("readahead").spawn_scoped(scope, || {
                        restart_on_panic(|| self.readahead.run(&self.replier))
                    })
                })
                .and_then(|_| {
                    for lister in self.lister.iter().cycle().take(LISTERS) {
                        named("lister").spawn_scoped(scope, || lister.run())?;
                    }
                    session()
                });
            self.stop();
            outcome
        })
    }

    pub(crate) fn begin(self: &Arc<Self>, kind: Kind) {
        FORGETTING_SINCE.set(matches!(kind, Kind::Forget).then(Instant::now));
        let mut pool = self.pool.lock();
        MEMBERSHIP.with(|membership| {
            membership.get_or_init(|| {
                pool.members += 1;
                Membership(self.clone())
            });
        });
        pool.busy += 1;
        pool.begun += 1;
        self.wake_supervisor(&mut pool);
        if pool.listening() > 0 {
            return;
        }
        let forgetting_is_slow = pool.forgetting_is_slow;
        drop(pool);
        let needs_relief = match kind {
            Kind::Fsync | Kind::FsyncDir | Kind::SyncFs => true,
            Kind::Forget if forgetting_is_slow => self.has_request(),
            // Its sender does not wait, so what queues behind it is no sign of a second client.
            Kind::Release => false,
            // A second caller ends the following with its first request.
            _ => !self.replier.is_following() && self.has_request(),
        };
        if needs_relief {
            self.call_worker(&mut self.pool.lock());
        }
    }

    /// Sends `reply` to the thread `caller`, and returns when this worker is to read the next request.
    pub(crate) fn end(&self, kind: Kind, caller: u32, reply: impl FnOnce() + Send + 'static) {
        let left_to_replier = if matches!(kind, Kind::Forget | Kind::Release) {
            // Nobody waits for these, so they say nothing about who the caller is.
            reply();
            self.replier.is_following()
        } else if self.replier.follows(caller) {
            self.readahead.note_reply();
            self.replier.deliver(reply)
        } else {
            reply();
            self.replier.unpin();
            false
        };
        let mut pool = self.pool.lock();
        pool.busy -= 1;
        if let Some(start) = FORGETTING_SINCE.take() {
            pool.forgetting_is_slow = start.elapsed() > SLOW_FORGET;
        }
        self.wake_supervisor(&mut pool);
        if pool.listening() > 1 {
            pool.parked += 1;
            MutexGuard::unlocked(&mut pool, || self.replier.unpin());
            self.parked.wait_while(&mut pool, |pool| pool.called == 0 && !pool.stopped);
            pool.called = pool.called.saturating_sub(1);
            return;
        }
        let start = Instant::now();
        if left_to_replier || pool.busy > 0 || !pool.spin.is_due(start) {
            return;
        }
        drop(pool);
        let (found, end) = loop {
            let (found, now) = (self.has_request(), Instant::now());
            if found || now - start >= LONGEST_SPIN {
                break (found, now);
            }
        };
        self.pool.lock().spin.learn(found, start, end);
    }

    fn wake_supervisor(&self, pool: &mut Pool) {
        if std::mem::take(&mut pool.supervisor_sleeps) {
            self.supervisor.notify_one();
        }
    }

    fn call_worker(&self, pool: &mut Pool) {
        if pool.listening() == 0 && pool.parked > 0 {
            pool.parked -= 1;
            pool.called += 1;
            self.parked.notify_one();
        }
    }

    fn has_request(&self) -> bool {
        let ready =
            |device| poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&Timespec::default()));
        self.device.get().is_none_or(|device| ready(device) != Ok(0))
    }

    /// Ticks only while requests come, so that an idle server uses no CPU.
    fn relieve_slow_workers(&self) {
        let mut pool = self.pool.lock();
        // The request may have taken that long itself, so its reply gets one more tick.
        let mut late = None;
        while !pool.stopped {
            let begun = pool.begun;
            self.supervisor.wait_for(&mut pool, PATIENCE);
            if pool.begun != begun || pool.stopped {
                continue;
            }
            self.call_worker(&mut pool);
            if !self.replier.has_reply() {
                pool.supervisor_sleeps = true;
                self.supervisor.wait(&mut pool);
            } else if late == Some(begun) {
                MutexGuard::unlocked(&mut pool, || self.replier.rescue());
            }
            late = Some(begun);
        }
    }

    fn stop(&self) {
        self.pool.lock().stopped = true;
        self.replier.stop();
        self.readahead.stop();
        self.lister.iter().for_each(|lister| lister.stop());
        self.parked.notify_all();
        self.supervisor.notify_all();
    }
}

/// Starts `work` again after each panic, since requests would wait for ever without it.
fn restart_on_panic(work: impl Fn()) {
    let attempt = || {
        work();
        Ok(())
    };
    while catch_panic(attempt).is_err() {
        thread::sleep(PAUSE_WHEN_BUSY);
    }
}

#[test]
fn a_helper_thread_outlives_its_panics() {
    let runs = Cell::new(0);
    restart_on_panic(|| assert!(runs.replace(runs.get() + 1) == 2, "planted"));
    assert_eq!(runs.get(), 3);
}
