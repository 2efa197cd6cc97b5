//! The life of a FUSE server: mounted without threads, so that it can still fork, then served.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, RwLock, Weak};
use std::thread;

use anyhow::{Context, Result};
use plyfs_fusefs::{Mount, Requests};
use plyfs_host::MountEntry;
use plyfs_host::sys;
use plyfs_overlay::{Config, OpenError, Overlay};
use rustix::fs::Mode;
use rustix::process::umask;

use crate::backend::{Backend, Failure};
use crate::control::{Listener, Service};
use crate::report::{Activity, Report};
use crate::workspace::{Job, Outcome};
use crate::{mounts, output, rendezvous};

pub(crate) struct Server {
    overlay: Arc<Overlay>,
    mount: Mount,
    control: Listener,
    report: Report,
    config: Config,
    /// Tells this mount from a later one on the same folder.
    pub device: (u32, u32),
    /// Each job holds it shared. The process must not end without it.
    pub jobs: Arc<RwLock<()>>,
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
                jobs: Arc::default(),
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
            jobs: self.jobs.clone(),
        };
        let (socket, closed) = (self.control.name.clone(), Arc::new(AtomicBool::new(false)));
        let is_closed = closed.clone();
        let control = thread::Builder::new().name("control".into());
        let control = control.spawn(move || self.control.answer(&live, &is_closed));
        let control = control.context("cannot start a thread")?;
        let served = self.mount.serve().context("the FUSE server failed");
        // Whoever sees the socket go may take the upper.
        let no_jobs = self.jobs.write();
        drop((self.overlay, no_jobs));
        closed.store(true, SeqCst);
        let is_woken = rendezvous::connect(&socket).is_ok();
        rendezvous::withdraw(&socket);
        if is_woken {
            // A panic there has been logged.
            drop(control.join());
        }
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
    jobs: Arc<RwLock<()>>,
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
        let _running = self.jobs.read();
        let overlay = self.overlay.upgrade()?;
        Some(job.run(&overlay, &self.config))
    }

    fn is_working(&self) -> bool {
        self.jobs.try_write().is_err()
    }
}

/// Opens the layers, with the process set up to serve them.
pub(crate) fn open(config: &Config) -> Result<Overlay, OpenError> {
    // The kernel has already applied the caller's umask, or left it to a default ACL.
    umask(Mode::empty());
    if let Err(error) = sys::raise_descriptor_limit() {
        tracing::debug!("keeping the soft descriptor limit: {error}");
    }
    Overlay::open(config)
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name.into()).spawn(work);
    started.map(drop).context("cannot start a thread")
}
