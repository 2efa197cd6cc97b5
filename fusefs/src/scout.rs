//! The thread that merges directories ahead of a lone caller, on a core that would be idle.
//!
//! It works only while the courier follows a caller, which stops when the cores are busy.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use plyfs_overlay::Overlay;
use plyfs_overlay::protocol::guarded;

use crate::courier::Courier;
use crate::sys::Cores;

/// What was read ahead is kept for this long after the last step.
const SHELF_LIFE: Duration = Duration::from_millis(500);

pub(crate) struct Scout {
    overlay: Arc<Overlay>,
    thread: OnceLock<Thread>,
    is_out: AtomicBool,
    stopped: AtomicBool,
}

impl Scout {
    pub(crate) fn new(overlay: Arc<Overlay>) -> Self {
        let (thread, is_out, stopped) = Default::default();
        Self { overlay, thread, is_out, stopped }
    }

    /// Sends the scout out if there is enough to do.
    pub(crate) fn send_out(&self) {
        if let Some(thread) = self.thread.get()
            && self.overlay.wants_read_ahead()
            && !self.is_out.swap(true, Relaxed)
        {
            thread.unpark();
        }
    }

    /// The scout's own thread.
    pub(crate) fn run(&self, courier: &Courier) {
        let (cores, mut avoided) = (Cores::allowed(), None);
        self.thread.get_or_init(thread::current);
        while !self.stopped.load(Relaxed) {
            if !self.is_out.load(Relaxed) {
                self.overlay.drop_read_ahead();
                thread::park();
                continue;
            }
            while let Some(core) = courier.callers_core() {
                if avoided.replace(core) != Some(core) {
                    cores.keep_off(core);
                }
                if !guarded(|| Ok(self.overlay.read_ahead())).unwrap_or(false) {
                    break;
                }
            }
            self.is_out.store(false, Relaxed);
            thread::park_timeout(SHELF_LIFE);
        }
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, Relaxed);
        self.thread.get().inspect(|thread| thread.unpark());
    }
}
