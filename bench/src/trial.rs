//! One workload on one contender, from mount to unmount.
//!
//! A trial starts with a fresh mount, an empty upper and no dirty data, and its server is gone
//! before the next one starts. Only the driver's pass, or the mount command, is timed.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::getpid;

use crate::contender::Contender;
use crate::corpus::Corpus;
use crate::driver::{Driver, Tally, Work, big_file_size};
use crate::fingerprint::Fingerprint;
use crate::scratch::{Scratch, Site};
use crate::server::{Requests, Server, growth};
use crate::sys;
use crate::workload::{Group, Tree, Workload};

/// Every timed pass follows the same pause, so that none finds the cores more awake than another.
const PAUSE: Duration = Duration::from_millis(10);
const MOST_REPEATS: usize = 3;

#[derive(Default)]
pub(crate) struct Sample {
    pub(crate) elapsed: Duration,
    pub(crate) tally: Tally,
    pub(crate) caller_cpu: Option<Duration>,
    pub(crate) server_cpu: Option<Duration>,
    pub(crate) requests: Option<Requests>,
}

/// What all trials share.
pub(crate) struct Stage<'a> {
    scratch: &'a Scratch,
    small: Corpus,
    full: Corpus,
    driver: Driver,
}

struct Mounted<'a> {
    contender: &'a Contender,
    site: &'a Site,
    server: Option<&'a Server>,
    root: OwnedFd,
    mount_time: Duration,
}

impl<'a> Stage<'a> {
    pub(crate) fn prepare(scratch: &'a Scratch, files: usize, layers: usize) -> Result<Self> {
        let small = Corpus::open(scratch.home(), layers, layers, 0)?;
        let full = Corpus::open(scratch.home(), files, layers, big_file_size(files))?;
        let driver = Driver::new(&full)?;
        scratch.sync()?;
        Ok(Self { scratch, small, full, driver })
    }

    /// Runs `workload` and reads back what it read or changed.
    pub(crate) fn check(&self, workload: &Workload, contender: &Contender) -> Result<Fingerprint> {
        self.on_fresh_mount(workload, contender, |mounted| {
            let merged = &mounted.site.merged;
            let mut seen = Fingerprint::default();
            if let Some(work) = workload.timed {
                self.driver.run(work, mounted.root.as_fd())?;
                seen.add_content(merged, self.driver.content_of(work))?;
            }
            if workload.group == Group::Write || matches!(workload.timed, None | Some(Work::List)) {
                seen.add_listing(merged)?;
            }
            Ok(seen)
        })
    }

    /// A pass is not warm if the kernel took pages from the cache meanwhile, as hosts with proactive
    /// reclaim do even when idle. Such a sample is taken again if it reached the server.
    pub(crate) fn measure(&self, workload: &Workload, contender: &Contender) -> Result<Sample> {
        for _ in 0..MOST_REPEATS {
            let before = sys::reclaimed_pages()?;
            let sample = self.measure_once(workload, contender)?;
            let asked = sample.requests.as_ref().is_some_and(|requests| !requests.is_empty());
            let reclaimed = sys::reclaimed_pages()? - before;
            if workload.group != Group::Warm || !asked || reclaimed == 0 {
                return Ok(sample);
            }
            eprintln!(
                "the kernel reclaimed {reclaimed} cached pages during a warm sample; repeating it"
            );
        }
        self.measure_once(workload, contender)
    }

    fn measure_once(&self, workload: &Workload, contender: &Contender) -> Result<Sample> {
        self.on_fresh_mount(workload, contender, |mounted| match workload.timed {
            Some(work) => {
                let sample = self.timed_pass(work, mounted)?;
                // Otherwise a broken counter would pass for a silent warm pass.
                let silent = sample.requests.as_ref().is_some_and(Requests::is_empty);
                ensure!(
                    !silent || workload.group == Group::Warm,
                    "`plyfs status` counted no request, though the kernel cannot do this work alone"
                );
                Ok(sample)
            }
            None => Ok(Sample { elapsed: mounted.mount_time, ..Sample::default() }),
        })
    }

    fn timed_pass(&self, work: Work, mounted: &Mounted) -> Result<Sample> {
        let requests_before = mounted.requests()?;
        thread::sleep(PAUSE);
        let server_before = mounted.server_cpu()?;
        let caller_before = sys::cpu_time(getpid())?;
        let (elapsed, tally) = self.driver.run(work, mounted.root.as_fd())?;
        let caller_cpu = sys::cpu_time(getpid())? - caller_before;
        // What the server put off still counts towards its CPU time and requests.
        mounted.wait_until_idle()?;
        let server_cpu = mounted.server_cpu()?.zip(server_before).map(|(now, then)| now - then);
        let requests = requests_before.map(|before| mounted.requests_since(&before));
        Ok(Sample {
            elapsed,
            tally,
            caller_cpu: Some(caller_cpu),
            server_cpu,
            requests: requests.transpose()?,
        })
    }

    /// Calls `body` on a new mount on which the workload's untimed passes have run.
    fn on_fresh_mount<T>(
        &self,
        workload: &Workload,
        contender: &Contender,
        body: impl FnOnce(&Mounted) -> Result<T>,
    ) -> Result<T> {
        let corpus = match workload.tree {
            Tree::Small => &self.small,
            Tree::Full => &self.full,
        };
        let site = self.scratch.new_site()?;
        self.scratch.sync()?;
        let mount_time = contender.mount(corpus, &site)?;
        let outcome = contender.server(&site).and_then(|server| {
            // O_PATH asks the filesystem nothing, so the mount stays cold.
            let root =
                rustix::fs::open(&site.merged, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let mounted =
                Mounted { contender, site: &site, server: server.as_ref(), root, mount_time };
            self.run_untimed_passes(workload, &mounted)?;
            let value = body(&mounted)?;
            drop(mounted);
            contender.unmount(&site)?;
            server.map_or(Ok(()), Server::wait_for_exit)?;
            Ok(value)
        });
        if outcome.is_ok() {
            site.discard()?;
        } else {
            // So that the scratch space can be deleted. The first error is the one to report.
            let _ = unmount(&site.merged, UnmountFlags::DETACH);
            eprint!("{}", std::fs::read_to_string(&site.log).unwrap_or_default());
        }
        outcome
    }

    fn run_untimed_passes(&self, workload: &Workload, mounted: &Mounted) -> Result<()> {
        for &work in workload.before {
            self.driver.run(work, mounted.root.as_fd())?;
            if workload.group == Group::Write {
                // A FUSE mount with a writeback cache has dirty pages of its own.
                rustix::fs::syncfs(File::open(&mounted.site.merged)?)?;
            }
            mounted.wait_until_idle()?;
        }
        self.scratch.sync()
    }
}

impl Mounted<'_> {
    fn requests(&self) -> Result<Option<Requests>> {
        Ok(self.contender.status(self.site)?.map(|status| status.requests))
    }

    /// The requests since `before`, less those that asking for the counts causes itself.
    fn requests_since(&self, before: &Requests) -> Result<Requests> {
        let after = self.requests()?.unwrap_or_default();
        let asking = growth(&after, &self.requests()?.unwrap_or_default());
        Ok(growth(&asking, &growth(before, &after)))
    }

    fn server_cpu(&self) -> Result<Option<Duration>> {
        self.server.map(Server::cpu_time).transpose()
    }

    fn wait_until_idle(&self) -> Result<()> {
        self.server.map_or(Ok(()), Server::wait_until_idle)
    }
}
