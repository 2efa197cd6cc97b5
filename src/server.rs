//! The life of a FUSE server: mounted without threads, so that it can still fork, then served.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread;

use anyhow::{Context, Result};
use plyfs_fusefs::{Mount, Requests};
use plyfs_kernel_overlay::MountEntry;
use plyfs_overlay::{Config, OpenError, Overlay};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

use crate::backend::{Backend, Failure};
use crate::control::{Listener, Service};
use crate::report::{Activity, Report};
use crate::workspace::{Job, Outcome};
use crate::{mounts, output, rendezvous, sys};

pub(crate) struct Server {
    overlay: Arc<Overlay>,
    mount: Mount,
    control: Listener,
    report: Report,
    config: Config,
    /// Tells this mount from a later one on the same folder.
    pub device: (u32, u32),
}

impl Server {
    /// Opens the layers and mounts them. Requests queue until [`Server::serve`].
    pub(crate) fn mount(config: &Config, mountpoint: &Path) -> Result<Self, Failure> {
        let overlay = open(config).map_err(|error| Failure::BadInput(error.into()))?;
        let overlay = Arc::new(overlay);
        let mount = Mount::new(overlay.clone(), config, mountpoint)
            .map_err(|error| Failure::Unavailable(error.into()))?;
        let listen = || -> std::io::Result<_> {
            let device = MountEntry::device_of(mountpoint)?;
            Ok((device, Listener::bind(device)?))
        };
        match listen().context("cannot open the control channel") {
            Ok((device, control)) => Ok(Self {
                overlay,
                mount,
                control,
                report: Report::new(Backend::Fuse, config, mountpoint),
                config: config.clone(),
                device,
            }),
            Err(error) => {
                drop(mount);
                if let Err(error) = mounts::detach_if_dead(mountpoint) {
                    tracing::warn!("{error:#}");
                }
                Err(Failure::Unavailable(error))
            }
        }
    }

    /// Answers the kernel and the control channel until the mount is gone.
    pub(crate) fn serve(mut self, log: Option<PathBuf>) -> Result<()> {
        self.report.pid = Some(std::process::id());
        self.report.log = log.map(output::lossy);
        let live = Live {
            overlay: Arc::downgrade(&self.overlay),
            requests: self.mount.requests(),
            report: self.report,
            config: self.config,
        };
        let socket = self.control.name.clone();
        spawn("control", move || self.control.answer(&live))?;
        let served = self.mount.serve().context("the FUSE server failed");
        // Whoever sees the socket go may take the upper.
        drop(self.overlay);
        rendezvous::withdraw(&socket);
        served
    }
}

/// A mount, as its control channel sees it.
struct Live {
    /// Weak, so that the upper is let go as soon as serving ends.
    overlay: Weak<Overlay>,
    requests: Requests,
    report: Report,
    config: Config,
}

impl Service for Live {
    fn upper(&self) -> Option<&Path> {
        self.config.upper.as_deref()
    }

    fn status(&self) -> Option<Report> {
        let counters = self.overlay.upgrade()?.counters();
        let requests = self.requests.snapshot().into_iter();
        let activity = Activity {
            requests: Some(requests.map(|(kind, n)| (kind.into(), n)).collect()),
            copy_ups: Some(counters.copy_ups),
            copied_bytes: Some(counters.copied_bytes),
            nodes: Some(counters.nodes),
            descriptors: Some(counters.descriptors),
        };
        Some(Report { activity, ..self.report.clone() })
    }

    fn run(&self, job: &Job) -> Option<Result<Outcome>> {
        Some(job.run(&*self.overlay.upgrade()?, &self.config))
    }
}

/// Opens the layers, with the process set up to serve them.
pub(crate) fn open(config: &Config) -> Result<Overlay, OpenError> {
    // The kernel has already applied the caller's umask, or left it to a default ACL.
    umask(Mode::empty());
    raise_descriptor_limit();
    Overlay::open(config)
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name.into()).spawn(work);
    started.map(drop).context("cannot start a thread")
}

fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum.into_iter().chain(sys::MOST_DESCRIPTORS).min();
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current, maximum }) {
        tracing::debug!("keeping the soft descriptor limit: {error}");
    }
}
