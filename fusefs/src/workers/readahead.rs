//! The thread that works ahead of a caller, on a core that would be idle.
//!
//! It pushes the files that will be read next. While the reply thread follows a caller, it also
//! merges the directories that will be entered next. Both stop when the cores are busy.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plyfs_overlay::{NodeId, Overlay, catch_panic};

use super::PAUSE_WHEN_BUSY;
use super::next_files::NextFiles;
use super::push::Pusher;
use super::reply::Replier;
use crate::sys::{Cores, is_machine_busy};

/// What was read ahead is kept for this long after the last step.
const KEPT_FOR: Duration = Duration::from_millis(500);
/// A walk mostly enters its next directory within this time, and would outrun a thread that slept.
const LINGER: Duration = Duration::from_micros(100);

pub(crate) struct ReadAhead {
    overlay: Arc<Overlay>,
    cores: Cores,
    pub(super) pusher: Pusher,
    next_files: Mutex<NextFiles>,
    thread: OnceLock<Thread>,
    is_awake: AtomicBool,
    stopped: AtomicBool,
}

impl ReadAhead {
    pub(crate) fn new(overlay: Arc<Overlay>) -> io::Result<Self> {
        let (next_files, thread, is_awake, stopped) = Default::default();
        let (cores, pusher) = (Cores::allowed(), Pusher::new()?);
        Ok(Self { overlay, cores, pusher, next_files, thread, is_awake, stopped })
    }

    /// The start of the file `id` was asked for.
    pub(crate) fn note_read(&self, id: NodeId) {
        if self.cores.are_several()
            && let Ok(Some((dir, at, order))) = self.overlay.read_order(id)
            && self.next_files.lock().note_miss(dir, at, order)
        {
            self.wake();
        }
    }

    /// The kernel has all entries of `dir`.
    pub(crate) fn note_listing(&self, dir: NodeId) {
        if self.next_files.lock().enter(dir, 0) {
            self.wake();
        }
    }

    /// A caller that is being followed has been answered.
    pub(crate) fn note_reply(&self) {
        if self.overlay.wants_read_ahead() {
            self.wake();
        }
    }

    fn wake(&self) {
        if let Some(thread) = self.thread.get()
            && !self.is_awake.swap(true, Relaxed)
        {
            thread.unpark();
        }
    }

    /// The thread itself.
    pub(crate) fn run(&self, replier: &Replier) {
        let mut avoided = None;
        self.thread.get_or_init(thread::current);
        while !self.stopped.load(Relaxed) {
            if !self.is_awake.load(Relaxed) {
                self.overlay.drop_read_ahead();
                *self.next_files.lock() = NextFiles::default();
                thread::park();
                continue;
            }
            while !self.stopped.load(Relaxed) {
                let core = replier.callers_core();
                match core {
                    Some(core) if avoided.replace(core) != Some(core) => self.cores.keep_off(core),
                    None if is_machine_busy() => {
                        self.next_files.lock().pause(PAUSE_WHEN_BUSY);
                        break;
                    }
                    _ => {}
                }
                let merge = || core.is_some() && (self.overlay.read_ahead() || self.linger());
                if !catch_panic(|| Ok(self.push_next() || merge())).unwrap_or(false) {
                    break;
                }
            }
            self.is_awake.store(false, Relaxed);
            thread::park_timeout(KEPT_FOR);
        }
    }

    /// Returns false if there was no file to push. An error is left for the caller to meet.
    fn push_next(&self) -> bool {
        let next = self.next_files.lock().take(&self.overlay);
        next.map(|file| drop(self.pusher.push(&self.overlay, file))).is_some()
    }

    /// Returns whether files to push have turned up within a moment.
    fn linger(&self) -> bool {
        let start = Instant::now();
        while self.next_files.lock().has_credit() && start.elapsed() < LINGER {
            (0..32).for_each(|_| std::hint::spin_loop());
            if self.next_files.lock().is_due() {
                return true;
            }
        }
        false
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, Relaxed);
        self.thread.get().inspect(|thread| thread.unpark());
    }
}
