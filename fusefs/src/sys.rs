//! What the adapter asks of the platform.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Read;

use rustix::process::{Pid, getpriority_process};
use rustix::thread::{
    CapabilitySet, CpuSet, capabilities, gettid, sched_getaffinity, sched_setaffinity,
};

/// Whether the process can mount without `fusermount3`.
pub(crate) fn may_mount() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// fuser gives each worker a zeroed buffer of 16 MiB, of which little is ever touched. Once glibc
/// has seen one freed, it takes the next from the heap and clears every page, unless told not to.
pub(crate) fn keep_large_buffers_lazy() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ThreadId(Pid);

impl ThreadId {
    /// Makes this thread run only when no other wants its core. That cannot be undone.
    pub(crate) fn make_idle_priority() -> Option<Self> {
        // A short slice (Linux 6.12) bounds how long busy threads can keep it waiting.
        const SLICE_NANOSECONDS: u64 = 100_000;
        let attributes = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_policy: libc::SCHED_IDLE as u32,
            sched_flags: 0,
            sched_nice: getpriority_process(None).ok()?,
            sched_priority: 0,
            sched_runtime: SLICE_NANOSECONDS,
            sched_deadline: 0,
            sched_period: 0,
        };
        // SAFETY: the structure says how large it is.
        let status = unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
        (status == 0).then(|| Self(gettid()))
    }
}

/// The cores that the server was given.
pub(crate) struct Cores(CpuSet);

impl Cores {
    pub(crate) fn allowed() -> Self {
        Self(sched_getaffinity(None).unwrap_or_else(|_| CpuSet::new()))
    }

    pub(crate) fn are_several(&self) -> bool {
        self.0.count() > 1
    }

    /// Where the thread `id` ran last, if that is one of these.
    pub(crate) fn last_used_by(&self, id: u32) -> Option<usize> {
        const FIELDS_AFTER_NAME: usize = 37;
        let mut buffer = [0; 1024];
        let mut file = File::open(format!("/proc/{id}/task/{id}/stat")).ok()?;
        let length = file.read(&mut buffer).ok()?;
        let fields = buffer[..length].rsplit(|&byte| byte == b')').next()?;
        let core = str::from_utf8(fields).ok()?.split(' ').nth(FIELDS_AFTER_NAME)?.parse().ok()?;
        (core < CpuSet::MAX_CPU && self.0.is_set(core)).then_some(core)
    }

    /// Keeps `thread`, or else this one, on `core`, or else on any of these.
    pub(crate) fn pin(&self, thread: Option<ThreadId>, core: Option<usize>) {
        let mut one = CpuSet::new();
        core.inspect(|&core| one.set(core));
        let cores = if core.is_some() { &one } else { &self.0 };
        if let Err(error) = sched_setaffinity(thread.map(|thread| thread.0), cores) {
            tracing::debug!("cannot choose a thread's core: {error}");
        }
    }
}
