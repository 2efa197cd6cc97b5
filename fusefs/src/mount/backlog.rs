//! Requests that have to wait for other requests, or for a job that holds changes back.
//!
//! One worker takes them in turn, so that the others stay free however many there are.

use std::cell::Cell;
use std::collections::VecDeque;

use parking_lot::Mutex;
use plyfs_overlay::catch_panic;

use super::adapter::Adapter;
use crate::protocol::Kind;

type Request = Box<dyn FnOnce(&Adapter) + Send>;

/// `None` while no worker is at it.
#[derive(Default)]
pub(super) struct Backlog(Mutex<Option<VecDeque<Request>>>);

thread_local! {
    static IS_DRAINING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this worker is at a backlog, which counts as one long request.
pub(super) fn is_draining() -> bool {
    IS_DRAINING.get()
}

impl Backlog {
    /// Leaves `request` to the worker that is at the backlog, or becomes that worker.
    pub(super) fn add(&self, adapter: &Adapter, request: Request) {
        let was_idle = {
            let mut waiting = self.0.lock();
            let was_idle = waiting.is_none();
            waiting.get_or_insert_default().push_back(request);
            was_idle
        };
        // Beside a request as long as a `SYNCFS`, another worker listens.
        adapter.run_as(if was_idle { Kind::SyncFs } else { Kind::Other }, || {
            IS_DRAINING.set(true);
            while let Some(request) = was_idle.then(|| self.next()).flatten() {
                // After a panic the dropped reply has answered EIO.
                drop(catch_panic(|| {
                    request(adapter);
                    Ok(())
                }));
            }
            IS_DRAINING.set(false);
        });
    }

    fn next(&self) -> Option<Request> {
        let mut waiting = self.0.lock();
        let next = waiting.as_mut()?.pop_front();
        waiting.take_if(|_| next.is_none());
        next
    }
}
