//! The engine's system calls that differ between platforms.

mod interrupt;
mod memory;
#[cfg(all(target_os = "linux", not(feature = "portable")))]
#[path = "linux.rs"]
mod platform;
#[cfg(not(all(target_os = "linux", not(feature = "portable"))))]
#[path = "portable.rs"]
mod platform;
pub(crate) mod probes;
#[cfg(all(target_os = "linux", not(feature = "portable")))]
#[path = "inotify.rs"]
mod watching;
#[cfg(not(all(target_os = "linux", not(feature = "portable"))))]
#[path = "no_inotify.rs"]
mod watching;

use std::hash::{BuildHasher, RandomState};

use plyfs_host::Handle;
use plyfs_layer_index::{Metadata, Timestamp};
use rustix::fs::{self, Timespec, Timestamps};
use rustix::io::Result;

pub(crate) use self::interrupt::unless_killed;
pub use self::interrupt::{catch_panic, unless_abandoned, work_for};
pub use self::memory::give_memory_back;
pub(crate) use self::platform::*;
pub(crate) use self::watching::Watcher;

/// What has happened in the folder of a watch. An empty name stands for the folder itself.
#[allow(dead_code, reason = "only Linux has watches")]
pub(crate) enum Event<'a> {
    Edited(i32, &'a std::ffi::OsStr),
    /// The name was created, deleted or moved.
    Renamed(i32, &'a std::ffi::OsStr),
    Ended(i32),
    /// Events were lost.
    Overflow,
}

pub(crate) fn set_times(
    file: &Handle,
    atime: Option<NewTime>,
    mtime: Option<NewTime>,
) -> Result<()> {
    let spec = |time| match time {
        None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        Some(NewTime::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        Some(NewTime::At(Timestamp { seconds, nanoseconds })) => {
            Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() }
        }
    };
    let times = Timestamps { last_access: spec(atime), last_modification: spec(mtime) };
    file.set_times(&times)
}

pub(crate) fn restore_times(file: &Handle, from: &Metadata) -> Result<()> {
    set_times(file, Some(NewTime::At(from.atime)), Some(NewTime::At(from.mtime)))
}

/// The user and group id under which a user namespace shows those that it does not map.
pub(crate) fn overflow_ids() -> (u32, u32) {
    let read = |kind| {
        let text = std::fs::read_to_string(format!("/proc/sys/kernel/overflow{kind}"));
        text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(OVERFLOW_ID)
    };
    (read("uid"), read("gid"))
}

/// A time that is before the change time of every later change, and after that of every earlier one.
pub(crate) fn starting_time() -> Timestamp {
    let start = Timestamp::now();
    // On Linux, files get their times from a clock that lags by up to a tick.
    #[cfg(target_os = "linux")]
    loop {
        let coarse = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        let lags = (coarse.tv_sec, coarse.tv_nsec) <= (start.seconds, start.nanoseconds.into());
        if !lags || Timestamp::now() < start {
            break;
        }
        std::thread::sleep(std::time::Duration::from_micros(250));
    }
    start
}

/// A time to give a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewTime {
    /// The present.
    Now,
    /// This one.
    At(Timestamp),
}

/// What an id becomes that no range covers.
pub(crate) const OVERFLOW_ID: u32 = 65_534;

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), Timestamp::now().nanoseconds))
}
