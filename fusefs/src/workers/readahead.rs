//! The thread that merges directories ahead of a lone caller, on a core that would be idle.
//!
//! It works only while the reply thread follows a caller, which stops when the cores are busy.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use plyfs_overlay::{Overlay, catch_panic};

use super::reply::Replier;
use crate::sys::Cores;

/// What was read ahead is kept for this long after the last step.
const KEPT_FOR: Duration = Duration::from_millis(500);

pub(crate) struct ReadAhead {
    overlay: Arc<Overlay>,
    thread: OnceLock<Thread>,
    is_awake: AtomicBool,
    stopped: AtomicBool,
}

impl ReadAhead {
    pub(crate) fn new(overlay: Arc<Overlay>) -> Self {
        let (thread, is_awake, stopped) = Default::default();
        Self { overlay, thread, is_awake, stopped }
    }

    /// Wakes the thread if there is enough to do.
    pub(crate) fn wake(&self) {
        if let Some(thread) = self.thread.get()
            && self.overlay.wants_read_ahead()
            && !self.is_awake.swap(true, Relaxed)
        {
            thread.unpark();
        }
    }

    /// The thread itself.
    pub(crate) fn run(&self, replier: &Replier) {
        let (cores, mut avoided) = (Cores::allowed(), None);
        self.thread.get_or_init(thread::current);
        while !self.stopped.load(Relaxed) {
            if !self.is_awake.load(Relaxed) {
                self.overlay.drop_read_ahead();
                thread::park();
                continue;
            }
            while let Some(core) = replier.callers_core() {
                if avoided.replace(core) != Some(core) {
                    cores.keep_off(core);
                }
                if !catch_panic(|| Ok(self.overlay.read_ahead())).unwrap_or(false) {
                    break;
                }
            }
            self.is_awake.store(false, Relaxed);
            thread::park_timeout(KEPT_FOR);
        }
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, Relaxed);
        self.thread.get().inspect(|thread| thread.unpark());
    }
}
