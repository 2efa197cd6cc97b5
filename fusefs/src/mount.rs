//! Mounting, and the life of a session.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use fuser::{INodeNo, MountOption, Session, SessionACL};
use plyfs_overlay::{Config, Overlay, Stale};

use crate::pacing::{Pacing, WORKERS};
use crate::serving::Adapter;
use crate::{Requests, sys};

/// An overlay that is mounted. Dropping it unmounts.
pub struct Mount {
    session: Session<Adapter>,
    requests: Requests,
    pacing: Arc<Pacing>,
}

impl Mount {
    /// Mounts `overlay` with the flags of `config`, through `fusermount3` if the process may not
    /// mount. It starts no thread, and programs that use the mount wait until [`serve`](Self::serve).
    pub fn new(overlay: Arc<Overlay>, config: &Config, mountpoint: &Path) -> io::Result<Self> {
        sys::keep_large_buffers_lazy();
        let (requests, pacing) = (Requests::default(), Arc::new(Pacing::new()));
        let adapter = Adapter::new(overlay.clone(), config, requests.clone(), pacing.clone());
        let session =
            Session::new(adapter, mountpoint, &session_config(config, overlay.is_read_only()))?;
        pacing.attach(session.as_fd().try_clone_to_owned()?);
        let notifier = session.notifier();
        overlay.observe(move |id, stale| {
            let dropped = match stale {
                // From a negative offset on, no cached page is dropped.
                Stale::Attributes => notifier.inval_inode(INodeNo(id.0), -1, 0),
                Stale::Listing | Stale::Data => notifier.inval_inode(INodeNo(id.0), 0, 0),
                Stale::Name(name) => notifier.inval_entry(INodeNo(id.0), name),
            };
            if let Err(error) = dropped {
                tracing::debug!("cannot drop the kernel's cache of node {}: {error}", id.0);
            }
        });
        Ok(Self { session, requests, pacing })
    }

    /// The counts of this mount's requests.
    pub fn requests(&self) -> Requests {
        self.requests.clone()
    }

    /// Answers requests on several threads until the filesystem is unmounted.
    pub fn serve(self) -> io::Result<()> {
        let Self { session, pacing, .. } = self;
        pacing.supervise(|| session.run())
    }
}

/// The kernel's check would refuse a plain user's `chown`. It guards nothing in a mount that only
/// that user can enter, and whose real files are all theirs.
pub(crate) fn checks_permissions(config: &Config) -> bool {
    config.stat_override.is_none() || config.flags.allow_other || sys::may_mount()
}

fn session_config(config: &Config, read_only: bool) -> fuser::Config {
    let flags = &config.flags;
    // Whoever may mount gets the kernel overlay's defaults; `fusermount3` would refuse them.
    let may_mount = sys::may_mount();
    let chosen = [
        (checks_permissions(config), MountOption::DefaultPermissions),
        (read_only, MountOption::RO),
        (flags.suid.unwrap_or(may_mount), MountOption::Suid),
        (flags.dev.unwrap_or(may_mount), MountOption::Dev),
        (flags.no_exec, MountOption::NoExec),
        (flags.no_atime, MountOption::NoAtime),
        (flags.sync, MountOption::Sync),
        (flags.dir_sync, MountOption::DirSync),
    ];
    // `fusermount3` gets the source among the options.
    let source = config.source.as_deref().filter(|name| may_mount || !name.contains([',', '\\']));
    let mut session = fuser::Config::default();
    session.mount_options = vec![
        MountOption::FSName(source.unwrap_or("plyfs").into()),
        // fuser passes a subtype to `fusermount3`, but only a custom option to `mount` itself.
        match may_mount && !cfg!(feature = "libfuse3") {
            true => MountOption::CUSTOM("subtype=plyfs".into()),
            false => MountOption::Subtype("plyfs".into()),
        },
    ];
    let labels = config.selinux_labels.iter().map(|(name, label)| format!("{name}=\"{label}\""));
    session.mount_options.extend(labels.map(MountOption::CUSTOM));
    session
        .mount_options
        .extend(chosen.into_iter().filter_map(|(wanted, option)| wanted.then_some(option)));
    session.acl = if may_mount || flags.allow_other { SessionACL::All } else { SessionACL::Owner };
    session.n_threads = Some(WORKERS);
    session
}
