//! The life of a FUSE server: mounted without threads, so that it can still fork, then served.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, RwLock, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use plyfs_fusefs::{Mount, Requests};
use plyfs_host::{MountEntry, sys, terminal};
use plyfs_overlay::{Config, Overlay};
use plyfs_sandbox::Failure;
use plyfs_workspace::layers;

use crate::backend::Backend;
use crate::control::{Listener, Service, address};
use crate::job::{Job, Outcome};
use crate::mounts::{self, IfBusy};
use crate::report::{Activity, Report};

/// How long files that are still open keep working after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);

pub struct Server {
    overlay: Arc<Overlay>,
    mount: Mount,
    control: Listener,
    report: Report,
    config: Config,
    /// Tells this mount from a later one on the same folder.
    device: (u32, u32),
    /// Each job holds it shared. The process must not end without it.
    jobs: Arc<RwLock<()>>,
}

impl Server {
    /// Opens the layers and mounts them. Requests queue until [`Server::serve`].
    pub(crate) fn mount(config: &Config, mountpoint: &Path) -> Result<Self, Failure> {
        let overlay = layers::open(config).map_err(|error| Failure::BadInput(error.into()))?;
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

    /// Serves until the mount is gone or a signal stops it. `report` gets an error that ends the process.
    pub fn serve(
        self,
        mountpoint: PathBuf,
        log: Option<PathBuf>,
        report: fn(&anyhow::Error),
    ) -> Result<()> {
        std::env::set_current_dir("/").context("cannot leave the current folder")?;
        let (device, jobs) = (self.device, self.jobs.clone());
        spawn("signals", move || {
            let unmounted = sys::stop_signals().wait().map_err(Into::into).and_then(|_| {
                match MountEntry::device_of(&mountpoint).is_ok_and(|shown| shown == device) {
                    true => mounts::unmount(&mountpoint, Backend::Fuse, IfBusy::Detach),
                    // Already detached, or covered by a mount that is not ours to remove.
                    false => Ok(()),
                }
            });
            if let Err(error) = &unmounted {
                report(error);
            }
            // The main thread ends the process sooner, unless programs still use the mount.
            // A job that is running ends first, and has that time to send its answer.
            drop(jobs.write());
            thread::sleep(GRACE);
            let _no_jobs = jobs.write();
            tracing::warn!("stopping while the mount is still in use");
            std::process::exit(unmounted.is_err().into());
        })?;
        self.answer(log)
    }

    /// Answers the kernel and the control channel until the mount is gone.
    fn answer(mut self, log: Option<PathBuf>) -> Result<()> {
        self.report.pid = Some(std::process::id());
        self.report.log = log.map(terminal::lossy);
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
        let is_woken = address::connect(&socket).is_ok();
        address::withdraw(&socket);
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
        let activity = Activity::of(&*self.overlay.upgrade()?, self.requests.snapshot());
        Some(Report { activity, ..self.report.clone() })
    }

    fn run(&self, job: &Job) -> Option<Result<Outcome>> {
        let _running = self.jobs.read();
        let overlay = self.overlay.upgrade()?;
        let outcome = job.run(&overlay, &self.config);
        // An apply's plan is as large as its changes, and the server may go on for days.
        if job.writes() {
            plyfs_overlay::give_memory_back();
        }
        Some(outcome)
    }

    fn is_working(&self) -> bool {
        self.jobs.try_write().is_err()
    }
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name.into()).spawn(work);
    started.map(drop).context("cannot start a thread")
}
