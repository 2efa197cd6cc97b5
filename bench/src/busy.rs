//! Other work for every core.

use std::process::{Child, Command};

use anyhow::Result;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// One spinning process on each core, until this is dropped.
#[derive(Default)]
pub(crate) struct Spinners(Vec<Child>);

impl Spinners {
    pub(crate) fn start() -> Result<Self> {
        let (allowed, mut spinners) = (sched_getaffinity(None)?, Self::default());
        for core in (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)) {
            let child = Command::new("sh").args(["-c", "while :; do :; done"]).spawn()?;
            let (pid, mut only) = (Pid::from_child(&child), CpuSet::new());
            spinners.0.push(child);
            only.set(core);
            sched_setaffinity(Some(pid), &only)?;
        }
        Ok(spinners)
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }
}

impl Drop for Spinners {
    fn drop(&mut self) {
        for child in &mut self.0 {
            // One that is missed ends with the PID namespace.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
