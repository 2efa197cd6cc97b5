//! The transport for `/dev/fuse` and macOS: mounting, and the life of a session on fuser.
//!
//! However many requests wait for a job or for the kernel, a worker is left for reads.

mod adapter;
mod backlog;
#[cfg(target_os = "linux")]
mod connection;
mod convert;
mod filesystem;
mod invalidation;
mod read;
mod reply;
mod unmount;

use std::io;
use std::path::Path;
use std::sync::Arc;

use fuser::{BackgroundSession, MountOption, Session, SessionACL};
use plyfs_overlay::{Config, Overlay, PORTABLE};

use crate::protocol::Requests;
use crate::sys;
use crate::workers::WORKERS;
use adapter::Adapter;
#[cfg(target_os = "linux")]
pub use connection::connect;
use invalidation::Invalidations;
pub use unmount::unmount;

/// An overlay that is mounted. Dropping it unmounts.
pub struct Mount {
    session: Life,
    requests: Requests,
    invalidations: Arc<Invalidations>,
}

enum Life {
    #[cfg(target_os = "linux")]
    Waiting(Box<Session<Adapter>>, Arc<crate::workers::Workers>, Arc<Overlay>),
    /// On macOS a mount is only complete once its first requests are answered.
    Running(BackgroundSession),
}

impl Mount {
    /// Mounts `overlay` with the flags of `config`, through `fusermount3` if the process may not
    /// mount. It starts no thread, and programs that use the mount wait until [`serve`](Self::serve).
    /// But where [`PORTABLE`] holds, serving starts here, and the process must not fork any more.
    pub fn new(overlay: Arc<Overlay>, config: &Config, mountpoint: &Path) -> io::Result<Self> {
        let options = session_config(config, &overlay);
        Self::start(overlay, config, None, |adapter| Session::new(adapter, mountpoint, &options))
    }

    /// As [`new`](Self::new), for a mount that another process has made with
    /// [`connect`](crate::connect). Dropping this only cuts it off.
    #[cfg(target_os = "linux")]
    pub fn on_connection(
        overlay: Arc<Overlay>,
        config: &Config,
        connection: std::os::fd::OwnedFd,
    ) -> io::Result<Self> {
        let options = session_config(config, &overlay);
        // A live folder's view lies over that folder.
        let shown_at = config.lowers.first().filter(|_| config.live_lowers);
        Self::start(overlay, config, shown_at.map(AsRef::as_ref), |adapter| {
            Session::from_fd(adapter, connection, SessionACL::All, options)
        })
    }

    fn start(
        overlay: Arc<Overlay>,
        config: &Config,
        #[cfg_attr(target_os = "macos", expect(unused_variables))] shown_at: Option<&Path>,
        open_session: impl FnOnce(Adapter) -> io::Result<Session<Adapter>>,
    ) -> io::Result<Self> {
        sys::keep_large_buffers_lazy();
        let invalidations = Invalidations::new(config);
        let start = |workers| {
            let adapter = Adapter::new(overlay.clone(), config, workers, invalidations.clone());
            let requests = adapter.handlers.requests();
            let session = open_session(adapter)?;
            invalidations.connect(&overlay, session.notifier());
            io::Result::Ok((session, requests))
        };
        #[cfg(target_os = "linux")]
        if !PORTABLE {
            let workers = Arc::new(crate::workers::Workers::new(overlay.clone(), shown_at)?);
            let (session, requests) = start(Some(workers.clone()))?;
            invalidations.heed(&workers);
            // Under `writeback` the kernel may hold written pages of which the server knows nothing.
            let notifier = Some(session.notifier()).filter(|_| !config.writeback);
            workers.attach(std::os::fd::AsFd::as_fd(&session).try_clone_to_owned()?, notifier);
            let session = Life::Waiting(session.into(), workers, overlay);
            return Ok(Self { session, requests, invalidations });
        }
        let (session, requests) = start(None)?;
        Ok(Self { session: Life::Running(session.spawn()?), requests, invalidations })
    }

    /// The counts of this mount's requests.
    pub fn requests(&self) -> Requests {
        self.requests.clone()
    }

    /// Gives a function that waits until the kernel has dropped what the overlay has reported stale.
    pub fn cache_barrier(&self) -> impl Fn() + Send + Sync + use<> {
        let invalidations = self.invalidations.clone();
        move || invalidations.wait_until_told()
    }

    /// Gives a function to call between two commands. It has the kernel fetch, in the background and
    /// through the mount's `root`, the attributes that it has dropped since the last call.
    #[cfg(target_os = "linux")]
    pub fn restat(&self, root: std::os::fd::OwnedFd) -> impl Fn() + Send + Sync + use<> {
        let restat = match &self.session {
            Life::Waiting(_, workers, _) => Some(workers.restat.connect(root)),
            Life::Running(_) => None,
        };
        move || restat.iter().for_each(|restat| restat.start())
    }

    /// Answers requests on several threads until the filesystem is unmounted.
    pub fn serve(self) -> io::Result<()> {
        match self.session {
            #[cfg(target_os = "linux")]
            Life::Waiting(session, workers, overlay) => {
                let served =
                    self.invalidations.during(&overlay, || workers.supervise(|| session.run()));
                tracing::info!("requests: {:?}", self.requests.snapshot());
                served
            }
            Life::Running(session) => session.join(),
        }
    }
}

/// The kernel's check would refuse a plain user's `chown`. It guards nothing in a mount that only
/// that user can enter, and whose real files are all theirs.
fn checks_permissions(config: &Config) -> bool {
    config.stat_override.is_none() || config.flags.allow_other || sys::may_mount()
}

fn session_config(config: &Config, overlay: &Overlay) -> fuser::Config {
    let flags = &config.flags;
    // Whoever may mount gets the kernel overlay's defaults; `fusermount3` would refuse them.
    let may_mount = sys::may_mount();
    let chosen = [
        (!PORTABLE && checks_permissions(config), MountOption::DefaultPermissions),
        (overlay.is_read_only(), MountOption::RO),
        (flags.suid.unwrap_or(may_mount), MountOption::Suid),
        (flags.dev.unwrap_or(may_mount), MountOption::Dev),
        (flags.no_exec, MountOption::NoExec),
        (flags.no_atime, MountOption::NoAtime),
        (flags.sync, MountOption::Sync),
        (flags.dir_sync, MountOption::DirSync),
    ];
    let mut session = fuser::Config::default();
    session.mount_options = sys::identity_options(config);
    session
        .mount_options
        .extend(chosen.into_iter().filter_map(|(wanted, option)| wanted.then_some(option)));
    session.acl = if may_mount || flags.allow_other { SessionACL::All } else { SessionACL::Owner };
    session.n_threads = Some(WORKERS);
    session
}
