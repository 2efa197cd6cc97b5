//! Giving up long work for a process that is being killed, which cannot die until it has its answer.

use std::cell::Cell;

use rustix::io::{Errno, Result};

use crate::sys;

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
    if WAITER.get().is_some_and(sys::is_being_killed) { Err(Errno::INTR) } else { Ok(()) }
}
