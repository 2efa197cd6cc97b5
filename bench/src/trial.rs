//! One workload on one contender, from mount to unmount.
//!
//! A trial starts with a fresh mount, an empty upper and no dirty data, and its server is gone
//! before the next one starts. Only the driver's pass, or the mount command, is timed.

use std::fs::File;
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::calls::Pass;
use crate::contender::{Contender, Layers};
use crate::driver::{Driver, Work};
use crate::fingerprint::Fingerprint;
use crate::lifecycle;
use crate::mounted::Mounted;
use crate::scratch::{Scratch, Site};
use crate::server::Requests;
use crate::workload::{Group, Timed, Workload};

/// Every timed pass follows the same pause, so that none finds the cores more awake than another.
const PAUSE: Duration = Duration::from_millis(10);
const MOST_REPEATS: usize = 3;

#[derive(Default)]
pub(crate) struct Sample {
    pub(crate) pass: Pass,
    pub(crate) server_cpu: Option<Duration>,
    pub(crate) peak_memory: Option<u64>,
    pub(crate) requests: Option<Requests>,
}

pub(crate) struct Trial<'a> {
    pub(crate) scratch: &'a Scratch,
    pub(crate) workload: &'a Workload,
    pub(crate) contender: &'a Contender,
    pub(crate) layers: Layers<'a>,
    pub(crate) driver: &'a Driver,
}

impl Trial<'_> {
    pub(crate) fn run(&self, seen: Option<&mut Fingerprint>) -> Result<Sample> {
        match self.workload.timed {
            Timed::Pass(work) => self.undisturbed(work, seen),
            Timed::Mount => self.on_fresh_mount(|mounted| {
                let (server_cpu, peak_memory) = (mounted.server_cpu()?, mounted.peak_memory()?);
                seen.map_or(Ok(()), |seen| seen.add_listing(&mounted.site.merged))?;
                Ok(Sample { pass: mounted.mounting, server_cpu, peak_memory, requests: None })
            }),
            Timed::BuildSteps => lifecycle::build_steps(self, seen),
            Timed::Unmount(which) => lifecycle::unmount(self, which, seen),
            Timed::Job(..) => bail!("a job makes its own view"),
        }
    }

    pub(crate) fn new_site(&self) -> Result<Site> {
        self.scratch.new_site(self.workload.on_tmpfs)
    }

    pub(crate) fn mount<'a>(&'a self, site: &'a Site) -> Result<Mounted<'a>> {
        Mounted::new(self.contender, &self.layers, site)
    }

    /// A pass is not warm if the kernel took pages from the cache meanwhile, as hosts with proactive
    /// reclaim do even when idle. Its counters of that are not exact, so any sample that reached the
    /// server is taken again. A fault of plyfs's own shows each time.
    fn undisturbed(&self, work: Work, mut seen: Option<&mut Fingerprint>) -> Result<Sample> {
        for _ in 0..MOST_REPEATS {
            let sample = self.sample(work, seen.take())?;
            let asked = sample.requests.as_ref().is_some_and(|requests| !requests.is_empty());
            if self.workload.group != Group::Warm || !asked {
                return Ok(sample);
            }
            eprintln!("a warm sample reached the server; repeating it");
        }
        self.sample(work, None)
    }

    fn sample(&self, work: Work, seen: Option<&mut Fingerprint>) -> Result<Sample> {
        let group = self.workload.group;
        self.on_fresh_mount(|mounted| {
            let sample = self.timed_pass(work, mounted)?;
            // Otherwise a broken counter would pass for a silent warm pass.
            let silent = sample.requests.as_ref().is_some_and(Requests::is_empty);
            ensure!(
                !silent || !matches!(group, Group::Cold | Group::Write),
                "`plyfs status` counted no request, though the kernel cannot do this work alone"
            );
            if let Some(seen) = seen {
                seen.add_content(&mounted.site.merged, &self.driver.content_of(work)?)?;
                if self.workload.compares_listings() {
                    seen.add_listing(&mounted.site.merged)?;
                }
            }
            Ok(sample)
        })
    }

    fn timed_pass(&self, work: Work, mounted: &Mounted) -> Result<Sample> {
        let root = mounted.root()?;
        let requests_before = mounted.requests()?;
        thread::sleep(PAUSE);
        let server_before = mounted.server_cpu()?;
        let pass = self.driver.run(work, &mounted.site.merged, root.as_fd())?;
        // What the server put off still counts towards its CPU time and requests.
        mounted.wait_until_idle()?;
        let server_cpu = mounted.server_cpu()?.zip(server_before).map(|(now, then)| now - then);
        let requests = requests_before.map(|before| mounted.requests_since(&before)).transpose()?;
        Ok(Sample { pass, server_cpu, peak_memory: mounted.peak_memory()?, requests })
    }

    /// Calls `body` on a new mount on which the workload's untimed passes have run.
    fn on_fresh_mount(&self, body: impl FnOnce(&Mounted) -> Result<Sample>) -> Result<Sample> {
        let site = self.new_site()?;
        // A pass has its own sync below.
        if self.workload.timed == Timed::Mount {
            self.scratch.sync()?;
        }
        let mounted = self.mount(&site)?;
        for &work in self.workload.before {
            self.driver.run(work, &site.merged, mounted.root()?.as_fd())?;
            if self.workload.group.writes() {
                // A FUSE mount with a writeback cache has dirty pages of its own.
                rustix::fs::syncfs(File::open(&site.merged)?)?;
            }
            if self.workload.snapshots {
                self.contender.snapshot(&self.layers, &site)?;
            }
            mounted.wait_until_idle()?;
        }
        self.scratch.sync()?;
        let sample = body(&mounted)?;
        mounted.close()?;
        site.discard()?;
        Ok(sample)
    }
}
