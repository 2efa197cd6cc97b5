//! System calls that rustix lacks.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use memmap2::Mmap;
use rustix::process::{Pid, getpid};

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

/// The CPU time of this process and of the children that it has waited for, which no daemon is.
pub(crate) fn caller_cpu_time() -> io::Result<Duration> {
    let mut usage = MaybeUninit::uninit();
    // SAFETY: `usage` is valid for writing.
    if unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call succeeded, so it has filled `usage`.
    Ok(cpu_time(getpid())? + cpu_of(unsafe { usage.assume_init_ref() }))
}

fn cpu_of(usage: &libc::rusage) -> Duration {
    let span = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    span(usage.ru_utime) + span(usage.ru_stime)
}

/// A child that has ended, with the children that it waited for.
pub(crate) struct Ended {
    pub(crate) status: ExitStatus,
    pub(crate) cpu: Duration,
    /// The largest resident size among them, in bytes.
    pub(crate) peak_memory: u64,
}

/// Waits for `child`, or else for any. `None` if there is no such child.
pub(crate) fn reap(child: Option<Pid>) -> io::Result<Option<Ended>> {
    let (child, mut status) = (child.map_or(-1, Pid::as_raw_pid), 0);
    let mut usage = MaybeUninit::uninit();
    // SAFETY: `status` and `usage` are valid for writing.
    if unsafe { libc::wait4(child, &mut status, 0, usage.as_mut_ptr()) } < 0 {
        let error = io::Error::last_os_error();
        return if error.raw_os_error() == Some(libc::ECHILD) { Ok(None) } else { Err(error) };
    }
    // SAFETY: the call succeeded, so it has filled `usage`.
    let usage = unsafe { usage.assume_init_ref() };
    let (status, peak_memory) = (ExitStatus::from_raw(status), usage.ru_maxrss as u64 * 1024);
    Ok(Some(Ended { status, cpu: cpu_of(usage), peak_memory }))
}

pub(crate) fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the file is on a private mount, where nothing else changes it.
    unsafe { Mmap::map(file) }
}
