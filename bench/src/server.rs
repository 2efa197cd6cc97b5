//! Watching a FUSE server from outside: its requests, its CPU time and its end.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::Deserialize;

use crate::sys;

const PATIENCE: Duration = Duration::from_secs(30);
/// A server is idle once it has used no CPU for this long: more than a scheduler tick, because the
/// clock of a running process may advance only then.
const IDLE_SPAN: Duration = Duration::from_millis(12);

/// Counts by the request's name.
pub(crate) type Requests = BTreeMap<String, u64>;

/// The counts that grew from `earlier` to `later`, and by how much.
pub(crate) fn growth(earlier: &Requests, later: &Requests) -> Requests {
    later
        .iter()
        .map(|(name, count)| (name.clone(), count.saturating_sub(*earlier.get(name).unwrap_or(&0))))
        .filter(|(_, count)| *count > 0)
        .collect()
}

/// The part of `plyfs status --json` that is used here.
#[derive(Deserialize)]
pub(crate) struct Status {
    pub(crate) pid: i32,
    pub(crate) requests: Requests,
}

impl Status {
    pub(crate) fn ask(plyfs: &Path, mountpoint: &Path) -> Result<Self> {
        let output = Command::new(plyfs).arg("status").arg(mountpoint).arg("--json").output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`plyfs status` failed: {complaint}");
        serde_json::from_slice(&output.stdout).context("cannot read `plyfs status --json`")
    }
}

pub(crate) struct Server {
    pid: Pid,
    handle: OwnedFd,
}

impl Server {
    pub(crate) fn with_pid(pid: i32) -> Result<Self> {
        let pid = Pid::from_raw(pid).context("the server has no process id")?;
        let handle = pidfd_open(pid, PidfdFlags::empty()).context("the server is gone")?;
        Ok(Self { pid, handle })
    }

    /// Finds a daemon by its mountpoint. In a private PID namespace, few processes are candidates.
    pub(crate) fn with_argument(mountpoint: &Path) -> Result<Self> {
        let mut pids = Vec::new();
        for entry in fs::read_dir("/proc")? {
            pids.extend(entry?.file_name().to_str().and_then(|name| name.parse::<i32>().ok()));
        }
        // The newest, since a daemon's parents may not have ended yet.
        for pid in pids.into_iter().rev() {
            // A process that ends meanwhile is not the server.
            let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            if line.split(|&byte| byte == 0).any(|word| word == mountpoint.as_os_str().as_bytes()) {
                return Self::with_pid(pid);
            }
        }
        bail!("no process serves {}", mountpoint.display())
    }

    pub(crate) fn cpu_time(&self) -> Result<Duration> {
        sys::cpu_time(self.pid).context("cannot read the server's CPU time")
    }

    /// The largest resident size so far, in bytes.
    pub(crate) fn peak_memory(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid.as_raw_pid()))?;
        let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(field.context("the server is gone")?.trim().parse::<u64>()? * 1024)
    }

    /// Waits for work that goes on after the caller's last system call, such as RELEASE and FORGET.
    pub(crate) fn wait_until_idle(&self) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            let before = self.cpu_time()?;
            thread::sleep(IDLE_SPAN);
            if self.cpu_time()? == before {
                return Ok(());
            }
        }
        bail!("the server still uses CPU {PATIENCE:?} after the work")
    }

    pub(crate) fn wait_for_exit(self) -> Result<()> {
        let limit = Timespec::try_from(PATIENCE)?;
        let ended = poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], Some(&limit))?;
        ensure!(ended > 0, "the server still runs {PATIENCE:?} after the unmount");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_keeps_only_the_counts_that_rose() {
        let of = |text| serde_json::from_str::<Requests>(text).unwrap();
        let earlier = of(r#"{"lookup": 5, "read": 2}"#);
        let later = of(r#"{"lookup": 5, "read": 9, "write": 1}"#);
        assert_eq!(growth(&earlier, &later), of(r#"{"read": 7, "write": 1}"#));
    }
}
