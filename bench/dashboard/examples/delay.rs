//! A library for `LD_PRELOAD` that makes a FUSE server a fifth slower; see `bench/dashboard/plant`.
//!
//! Before each reply it spins for a fifth of the time since the last one. So it slows any steady
//! stream of requests by the same share, on any machine.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

const SHARE: f64 = 0.2;
/// A longer gap is no part of a stream of requests.
const IDLE: Duration = Duration::from_millis(2);

thread_local!(static LAST_REPLY: Cell<Option<Instant>> = const { Cell::new(None) });

unsafe extern "C" {
    fn pwritev2(fd: c_int, parts: *const c_void, count: c_int, at: i64, flags: c_int) -> isize;
}

/// Replaces the C library's `writev`, with which the server replies.
///
/// # Safety
///
/// As for `writev`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn writev(fd: c_int, parts: *const c_void, count: c_int) -> isize {
    let mut now = Instant::now();
    let gap = LAST_REPLY.get().map(|last| now - last).filter(|&gap| gap < IDLE);
    let until = now + gap.unwrap_or_default().mul_f64(SHARE);
    while now < until {
        now = Instant::now();
    }
    LAST_REPLY.set(Some(now));
    // SAFETY: at offset -1 this is `writev`, whose terms the caller meets.
    unsafe { pwritev2(fd, parts, count, -1, 0) }
}
