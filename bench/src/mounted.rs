//! A live mount and its server.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{Mode, OFlags};
use rustix::mount::{UnmountFlags, unmount};

use crate::calls::{Pass, Tally};
use crate::contender::{Contender, Layers};
use crate::scratch::Site;
use crate::server::{Requests, Server, growth};

pub(crate) struct Mounted<'a> {
    contender: &'a Contender,
    pub(crate) site: &'a Site,
    server: Option<Server>,
    /// What the mount command took.
    pub(crate) mounting: Pass,
    rescue: Rescue,
}

/// After a failure, detaches a mount so that the scratch space can be deleted, and shows its log.
struct Rescue(Option<(PathBuf, PathBuf)>);

impl Drop for Rescue {
    fn drop(&mut self) {
        if let Some((merged, log)) = &self.0 {
            // The first error is the one to report.
            let _ = unmount(merged, UnmountFlags::DETACH);
            eprint!("{}", std::fs::read_to_string(log).unwrap_or_default());
        }
    }
}

impl<'a> Mounted<'a> {
    pub(crate) fn new(contender: &'a Contender, layers: &Layers, site: &'a Site) -> Result<Self> {
        let mounting = Pass::self_timed(|| Ok((contender.mount(layers, site)?, Tally::default())))?;
        let rescue = Rescue(Some((site.merged.clone(), site.log.clone())));
        Ok(Self { contender, site, server: contender.server(site)?, mounting, rescue })
    }

    /// O_PATH asks the filesystem nothing, so the mount stays cold.
    pub(crate) fn root(&self) -> Result<OwnedFd> {
        Ok(rustix::fs::open(&self.site.merged, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
    }

    /// The server may outlast this; `finish` waits for it.
    pub(crate) fn unmount(&self) -> Result<()> {
        self.contender.unmount(self.site)
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        self.server.map_or(Ok(()), Server::wait_for_exit)?;
        self.rescue.0 = None;
        Ok(())
    }

    pub(crate) fn close(self) -> Result<()> {
        self.unmount()?;
        self.finish()
    }

    pub(crate) fn requests(&self) -> Result<Option<Requests>> {
        Ok(self.contender.status(self.site)?.map(|status| status.requests))
    }

    /// The requests since `before`, less those that asking for the counts causes itself.
    pub(crate) fn requests_since(&self, before: &Requests) -> Result<Requests> {
        let after = self.requests()?.unwrap_or_default();
        let asking = growth(&after, &self.requests()?.unwrap_or_default());
        Ok(growth(&asking, &growth(before, &after)))
    }

    pub(crate) fn server_cpu(&self) -> Result<Option<Duration>> {
        self.server.as_ref().map(Server::cpu_time).transpose()
    }

    pub(crate) fn peak_memory(&self) -> Result<Option<u64>> {
        self.server.as_ref().map(Server::peak_memory).transpose()
    }

    pub(crate) fn wait_until_idle(&self) -> Result<()> {
        self.server.as_ref().map_or(Ok(()), Server::wait_until_idle)
    }
}
