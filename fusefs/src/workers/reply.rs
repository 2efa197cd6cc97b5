//! Keeping a lone caller and the server on one core.
//!
//! Waking an idle core costs more than most requests do. The scheduler wakes a caller on its own
//! core only if that looks idle, which it does while nothing but an idle-priority thread runs there.
//! So the worker moves to the caller's core, and leaves the reply to such a thread.
//!
//! Busy cores starve the reply thread. It therefore does no work and holds no lock that others
//! wait for, and the supervisor takes over a reply that it leaves lying. It must still run for the
//! process to end, so it keeps its normal priority until a caller is followed, and none is on a
//! busy machine.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{
    AtomicBool, AtomicU32, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
    fence,
};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::sys::{Cores, ThreadId, is_machine_busy};

/// After this many requests in a row from one thread, it is followed.
const STREAK: u32 = 8;
/// The bounds on the replies between two looks for the caller's core.
const FEWEST_UNCHECKED: u32 = 3;
const MOST_UNCHECKED: u32 = 256;
const SHORTEST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// This many replies on time show that the cores are no longer busy.
const REPLIES_TO_FORGIVE: u32 = 256;
/// A thread that stays runnable need not be woken. On a core with no other work, a turn is 1 µs.
const TURNS_BEFORE_SLEEP: u32 = 16;
const TURNS_BEFORE_DOUBT: u32 = 4;
const NO_CORE: usize = usize::MAX;

type Reply = Box<dyn FnOnce() + Send>;

pub(crate) struct Replier {
    cores: Cores,
    is_wanted: OnceLock<()>,
    thread: OnceLock<(Thread, ThreadId)>,
    /// Only ever tried, because the reply thread may be starved while it holds this.
    mailbox: Mutex<Option<Reply>>,
    /// A reply was posted and has not left yet.
    pending: AtomicBool,
    caller: AtomicU32,
    core: AtomicUsize,
    stopped: AtomicBool,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    streak: u32,
    follows: bool,
    since_late: u32,
    pause: Duration,
    paused_until: Option<Instant>,
}

thread_local! {
    static PINNED_TO: Cell<usize> = const { Cell::new(NO_CORE) };
}

impl Replier {
    pub(crate) fn new() -> Self {
        Self {
            cores: Cores::allowed(),
            is_wanted: OnceLock::new(),
            thread: OnceLock::new(),
            mailbox: Mutex::default(),
            pending: AtomicBool::new(false),
            caller: AtomicU32::new(0),
            core: AtomicUsize::new(NO_CORE),
            stopped: AtomicBool::new(false),
            history: Mutex::default(),
        }
    }

    /// Notes a request from the thread `caller`, and returns whether to follow that thread.
    pub(crate) fn follows(&self, caller: u32) -> bool {
        let mut history = self.history.lock();
        if self.caller.swap(caller, Relaxed) != caller {
            history.streak = 0;
            self.core.store(NO_CORE, Relaxed);
        }
        history.streak = history.streak.saturating_add(1);
        history.paused_until.take_if(|until| *until <= Instant::now());
        let mut follows = caller != 0 && history.streak > STREAK && history.paused_until.is_none();
        if follows && !history.follows && self.cores.are_several() {
            follows = !is_machine_busy();
            match follows {
                true => *self.is_wanted.get_or_init(|| ()),
                false => history.paused_until = Some(Instant::now() + SHORTEST_PAUSE),
            }
        }
        history.follows = follows;
        history.since_late = history.since_late.saturating_add(follows.into());
        follows && self.thread.get().is_some()
    }

    /// Has the thread send `reply` once this worker sleeps. Returns false if it was sent here.
    pub(crate) fn deliver(&self, reply: impl FnOnce() + Send + 'static) -> bool {
        let mailbox = self.mailbox.try_lock();
        let (Some(mut mailbox), Some((replier, _))) = (mailbox, self.thread.get()) else {
            reply();
            return false;
        };
        // The answer to a read-ahead may still lie there, since its caller has gone on meanwhile.
        let earlier = mailbox.take();
        *mailbox = Some(Box::new(move || {
            earlier.into_iter().for_each(|earlier| earlier());
            reply();
        }));
        self.pending.store(true, Relaxed);
        drop(mailbox);
        self.move_to(self.core.load(Relaxed));
        replier.unpark();
        true
    }

    /// Lets this worker run on any core again.
    pub(crate) fn unpin(&self) {
        self.move_to(NO_CORE);
    }

    /// Whether this worker is on a caller's core.
    pub(crate) fn is_following(&self) -> bool {
        PINNED_TO.get() != NO_CORE
    }

    pub(crate) fn callers_core(&self) -> Option<usize> {
        Some(self.core.load(Relaxed)).filter(|&core| core != NO_CORE)
    }

    pub(crate) fn has_reply(&self) -> bool {
        self.pending.load(Relaxed)
    }

    /// Sends a reply that the reply thread has left lying, and gives it none for a while.
    pub(crate) fn rescue(&self) {
        let mut history = self.history.lock();
        if std::mem::take(&mut history.since_late) >= REPLIES_TO_FORGIVE {
            history.pause = Duration::ZERO;
        }
        history.pause = (history.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        history.paused_until = Some(Instant::now() + history.pause);
        drop(history);
        self.core.store(NO_CORE, Relaxed);
        if let Some((_, replier)) = self.thread.get() {
            self.cores.pin(Some(*replier), None);
        }
        self.send();
    }

    /// The reply thread itself. It ends where following cannot work.
    pub(crate) fn run(&self) {
        self.is_wanted.wait();
        let has_work = !self.stopped.load(Relaxed);
        let Some(id) = has_work.then(ThreadId::make_idle_priority).flatten() else { return };
        self.thread.get_or_init(|| (thread::current(), id));
        // With the one in `stop`: either that sees this thread, or this sees the stop.
        fence(SeqCst);
        // Turns on this core that brought no reply, and replies since the caller was looked for.
        let (mut idle_turns, mut unchecked) = (TURNS_BEFORE_SLEEP, 0);
        while !self.stopped.load(Relaxed) {
            if self.has_reply() {
                // A worker that has gone to sleep counts as running until the scheduler next looks.
                thread::yield_now();
                if self.send() {
                    (idle_turns, unchecked) = (0, unchecked + 1);
                }
                if unchecked >= MOST_UNCHECKED || self.core.load(Relaxed) == NO_CORE {
                    unchecked = 0;
                    self.find_caller();
                }
            } else if idle_turns < TURNS_BEFORE_SLEEP {
                idle_turns += 1;
                thread::yield_now();
                // Had the caller been woken here, it would have had the core by now.
                if idle_turns == TURNS_BEFORE_DOUBT && unchecked >= FEWEST_UNCHECKED {
                    unchecked = 0;
                    self.find_caller();
                }
            } else {
                thread::park();
            }
        }
    }

    /// Not by a worker: the answer can wait for an `execve` that waits for a request.
    fn find_caller(&self) {
        let core = self.cores.last_used_by(self.caller.load(Relaxed));
        if self.core.swap(core.unwrap_or(NO_CORE), Relaxed) != core.unwrap_or(NO_CORE) {
            self.cores.pin(None, core);
        }
        if core.is_none() {
            self.caller.store(0, Relaxed);
        }
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, Relaxed);
        self.is_wanted.get_or_init(|| ());
        fence(SeqCst);
        if let Some((replier, id)) = self.thread.get() {
            self.cores.pin(Some(*id), None);
            replier.unpark();
        }
    }

    fn send(&self) -> bool {
        let reply = self.mailbox.try_lock().and_then(|mut mailbox| {
            self.pending.store(false, Relaxed);
            mailbox.take()
        });
        reply.map(|reply| reply()).is_some()
    }

    fn move_to(&self, core: usize) {
        if PINNED_TO.replace(core) != core {
            self.cores.pin(None, Some(core).filter(|&core| core != NO_CORE));
        }
    }
}
