//! Ending one request's work early: after a panic, or for a process that is being killed, which
//! cannot die until it has its answer.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use plyfs_layer_index::{Error, Result};
use rustix::io::Errno;

thread_local! {
    static WAITER: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Says which thread of this host, if any, the work on this thread is for from now on.
pub fn work_for(thread: Option<u32>) {
    WAITER.set(thread);
}

/// For a point at which work can be given up without a trace. Other signals interrupt nothing, since
/// programs do not expect `EINTR` from a file.
pub(crate) fn unless_killed() -> Result<()> {
    if WAITER.get().is_some_and(super::is_being_killed) { Err(Errno::INTR.into()) } else { Ok(()) }
}

/// The same for a long wait. The kernel's read-ahead outlives the program that caused it.
#[doc(hidden)]
pub fn unless_abandoned() -> Result<()> {
    if WAITER.get().is_some_and(super::has_ended) {
        Err(Errno::INTR.into())
    } else {
        unless_killed()
    }
}

/// Runs one request's `work`. A panic fails this request alone.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(Error::because(Errno::IO, "the server panicked")))
}
