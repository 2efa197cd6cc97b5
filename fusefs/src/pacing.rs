//! Which worker takes the next request.
//!
//! Most of a round trip is the waking of an idle core. So only one worker listens, and after a
//! reply it looks for the next request for a moment before it sleeps, unless it shares the caller's
//! core (see `courier`). The others are parked until requests queue up or one takes long.

use std::cell::{Cell, OnceCell};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use plyfs_overlay::Overlay;
use plyfs_overlay::protocol::{Kind, guarded};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::courier::Courier;
use crate::scout::Scout;

/// How many requests can be slow at once before the rest must wait.
pub(crate) const WORKERS: usize = 16;

/// How long a request may keep the others waiting before another worker is called.
const PATIENCE: Duration = Duration::from_millis(1);
/// About the cost of being woken, so that looking in vain at most doubles it.
const LOOKOUT: Duration = Duration::from_micros(60);
/// A lookout that overruns by this much lost its core, so others need the cores.
const PREEMPTED: Duration = Duration::from_micros(500);
const PAUSE_WHEN_BUSY: Duration = Duration::from_millis(50);
/// A `FORGET` that takes this long has waited for the disk, to free a deleted file's blocks.
const SLOW_FORGET: Duration = Duration::from_micros(80);
const MOST_SKIPPED: u32 = 64;

pub(crate) struct Pacing {
    device: OnceLock<OwnedFd>,
    courier: Courier,
    scout: Scout,
    crew: Mutex<Crew>,
    parked: Condvar,
    supervisor: Condvar,
}

#[derive(Default)]
struct Crew {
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
    lookout: Lookout,
}

/// Looking out burns time, so it stops while it does not pay.
#[derive(Default)]
struct Lookout {
    misses: u32,
    to_skip: u32,
    paused_until: Option<Instant>,
}

/// A worker that finds the session over leaves without a word, and the parked ones must follow.
struct Membership(Arc<Pacing>);

thread_local! {
    static MEMBERSHIP: OnceCell<Membership> = const { OnceCell::new() };
    static FORGETTING_SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Crew {
    fn listening(&self) -> usize {
        self.members - self.busy - self.parked
    }
}

impl Lookout {
    fn is_due(&mut self, now: Instant) -> bool {
        let skip = self.to_skip > 0;
        self.to_skip -= u32::from(skip);
        !skip && self.paused_until.is_none_or(|until| now >= until)
    }

    fn learn(&mut self, found: bool, start: Instant, end: Instant) {
        if end - start > LOOKOUT + PREEMPTED {
            self.paused_until = Some(end + PAUSE_WHEN_BUSY);
        }
        self.misses = if found { 0 } else { self.misses.saturating_add(1) };
        self.to_skip = (2_u32.saturating_pow(self.misses.saturating_sub(2)) - 1).min(MOST_SKIPPED);
    }
}

impl Pacing {
    pub(crate) fn new(overlay: Arc<Overlay>) -> Self {
        let (device, crew, parked, supervisor) = Default::default();
        Self {
            device,
            courier: Courier::new(),
            scout: Scout::new(overlay),
            crew,
            parked,
            supervisor,
        }
    }

    pub(crate) fn attach(&self, device: OwnedFd) {
        self.device.get_or_init(|| device);
    }

    /// Runs `session`, whose workers call [`begin`](Self::begin) and [`end`](Self::end).
    pub(crate) fn supervise(&self, session: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let named = |name: &str| thread::Builder::new().name(name.into());
        thread::scope(|scope| {
            let outcome = named("supervisor")
                .spawn_scoped(scope, || persist(|| self.relieve_slow_workers()))
                .and_then(|_| {
                    named("courier").spawn_scoped(scope, || persist(|| self.courier.run()))
                })
                .and_then(|_| {
                    named("scout").spawn_scoped(scope, || persist(|| self.scout.run(&self.courier)))
                })
                .and_then(|_| session());
            self.stop();
            outcome
        })
    }

    pub(crate) fn begin(self: &Arc<Self>, kind: Kind) {
        FORGETTING_SINCE.set(matches!(kind, Kind::Forget).then(Instant::now));
        let mut crew = self.crew.lock();
        MEMBERSHIP.with(|membership| {
            membership.get_or_init(|| {
                crew.members += 1;
                Membership(self.clone())
            });
        });
        crew.busy += 1;
        crew.begun += 1;
        self.wake_supervisor(&mut crew);
        if crew.listening() > 0 {
            return;
        }
        let forgetting_is_slow = crew.forgetting_is_slow;
        drop(crew);
        let needs_relief = match kind {
            Kind::Fsync | Kind::FsyncDir | Kind::SyncFs => true,
            Kind::Forget if forgetting_is_slow => self.has_request(),
            // Its sender does not wait, so what queues behind it is no sign of a second client.
            Kind::Release => false,
            // A second caller ends the following with its first request.
            _ => !self.courier.is_following() && self.has_request(),
        };
        if needs_relief {
            self.call_worker(&mut self.crew.lock());
        }
    }

    /// Sends `reply` to the thread `caller`, and returns when this worker is to read the next request.
    pub(crate) fn end(&self, kind: Kind, caller: u32, reply: impl FnOnce() + Send + 'static) {
        let left_to_courier = if matches!(kind, Kind::Forget | Kind::Release) {
            // Nobody waits for these, so they say nothing about who the caller is.
            reply();
            self.courier.is_following()
        } else if self.courier.follows(caller) {
            self.scout.send_out();
            self.courier.deliver(reply)
        } else {
            reply();
            self.courier.unpin();
            false
        };
        let mut crew = self.crew.lock();
        crew.busy -= 1;
        if let Some(start) = FORGETTING_SINCE.take() {
            crew.forgetting_is_slow = start.elapsed() > SLOW_FORGET;
        }
        self.wake_supervisor(&mut crew);
        if crew.listening() > 1 {
            crew.parked += 1;
            MutexGuard::unlocked(&mut crew, || self.courier.unpin());
            self.parked.wait_while(&mut crew, |crew| crew.called == 0 && !crew.stopped);
            crew.called = crew.called.saturating_sub(1);
            return;
        }
        let start = Instant::now();
        if left_to_courier || crew.busy > 0 || !crew.lookout.is_due(start) {
            return;
        }
        drop(crew);
        let (found, end) = loop {
            let (found, now) = (self.has_request(), Instant::now());
            if found || now - start >= LOOKOUT {
                break (found, now);
            }
        };
        self.crew.lock().lookout.learn(found, start, end);
    }

    fn wake_supervisor(&self, crew: &mut Crew) {
        if std::mem::take(&mut crew.supervisor_sleeps) {
            self.supervisor.notify_one();
        }
    }

    fn call_worker(&self, crew: &mut Crew) {
        if crew.listening() == 0 && crew.parked > 0 {
            crew.parked -= 1;
            crew.called += 1;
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
        let mut crew = self.crew.lock();
        // The request may have taken that long itself, so its reply gets one more tick.
        let mut late = None;
        while !crew.stopped {
            let begun = crew.begun;
            self.supervisor.wait_for(&mut crew, PATIENCE);
            if crew.begun != begun || crew.stopped {
                continue;
            }
            self.call_worker(&mut crew);
            if !self.courier.has_reply() {
                crew.supervisor_sleeps = true;
                self.supervisor.wait(&mut crew);
            } else if late == Some(begun) {
                MutexGuard::unlocked(&mut crew, || self.courier.rescue());
            }
            late = Some(begun);
        }
    }

    fn stop(&self) {
        self.crew.lock().stopped = true;
        self.courier.stop();
        self.scout.stop();
        self.parked.notify_all();
        self.supervisor.notify_all();
    }
}

/// Starts `work` again after each panic, since requests would wait for ever without it.
fn persist(work: impl Fn()) {
    let attempt = || {
        work();
        Ok(())
    };
    while guarded(attempt).is_err() {
        thread::sleep(PAUSE_WHEN_BUSY);
    }
}

#[test]
fn a_helper_thread_outlives_its_panics() {
    let runs = Cell::new(0);
    persist(|| assert!(runs.replace(runs.get() + 1) == 2, "planted"));
    assert_eq!(runs.get(), 3);
}
