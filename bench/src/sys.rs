//! System calls that rustix lacks.
#![allow(unsafe_code)]

use std::io;
use std::time::Duration;

use rustix::process::Pid;

/// The user and system time of all of a process's threads, ended ones included. /proc has this only
/// in steps of 10 ms.
pub(crate) fn cpu_time(pid: Pid) -> io::Result<Duration> {
    let mut clock = 0;
    // SAFETY: `clock` is valid for writing.
    let error = unsafe { libc::clock_getcpuclockid(pid.as_raw_pid(), &mut clock) };
    if error != 0 {
        return Err(io::Error::from_raw_os_error(error));
    }
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    if unsafe { libc::clock_gettime(clock, &mut time) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// How many pages the kernel has taken from the page cache since it started.
pub(crate) fn reclaimed_pages() -> std::io::Result<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat")?;
    let count = counters.lines().find_map(|line| line.strip_prefix("pgsteal_file ")?.parse().ok());
    Ok(count.unwrap_or(0))
}
