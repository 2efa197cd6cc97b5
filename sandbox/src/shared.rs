//! A view that one process serves for many commands, which come and go.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io, thread};

use anyhow::{Context, Result, anyhow};
use plyfs_fusefs::{IfBusy, Mount};
use plyfs_host::mount_table;
use plyfs_overlay::{Config, Overlay, PORTABLE};

use crate::Channel;

/// A shared view whose overlay is yet to be opened.
pub struct Unserved {
    mountpoint: PathBuf,
    /// The namespaces, the mount's root, and the FUSE connection.
    descriptors: Vec<OwnedFd>,
}

/// A shared view that is being served.
pub struct SharedView {
    mountpoint: PathBuf,
    namespaces: Vec<OwnedFd>,
    barrier: Box<dyn Fn() + Send + Sync>,
    restat: Box<dyn Fn() + Send + Sync>,
}

impl Unserved {
    /// Adapts `config`, with which the overlay is then to be opened. The process must have no threads.
    pub fn new(config: &mut Config, mountpoint: &Path) -> Result<Self> {
        SharedView::clear(mountpoint)?;
        fs::create_dir(mountpoint).with_context(|| format!("cannot create {mountpoint:?}"))?;
        (config.live_lowers, config.flags.dev) = (!PORTABLE, Some(false));
        #[cfg(target_os = "linux")]
        if !PORTABLE
            && let Some(descriptors) = crate::namespaced::connect_shared(config, mountpoint)?
        {
            return Ok(Self { mountpoint: mountpoint.into(), descriptors });
        }
        Ok(Self { mountpoint: mountpoint.into(), descriptors: Vec::new() })
    }

    /// Answers requests on threads of its own, and calls `ended` if they stop.
    pub fn serve(
        self,
        (overlay, config): (Arc<Overlay>, &Config),
        ended: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> Result<SharedView> {
        let Self { mountpoint, descriptors: mut namespaces } = self;
        let mount = match namespaces.pop() {
            #[cfg(target_os = "linux")]
            Some(connection) => Mount::on_connection(overlay, config, connection),
            _ => Mount::new(overlay, config, &mountpoint),
        };
        let mount = mount.map_err(|error| anyhow!("{}", error.to_string().trim_end()))?;
        let barrier = Box::new(mount.cache_barrier());
        let restat: Box<dyn Fn() + Send + Sync> = match namespaces.pop() {
            #[cfg(target_os = "linux")]
            Some(root) => Box::new(mount.restat(root)),
            _ => Box::new(|| {}),
        };
        thread::Builder::new().name("serve".into()).spawn(move || ended(mount.serve()))?;
        Ok(SharedView { mountpoint, namespaces, barrier, restat })
    }
}

impl SharedView {
    /// Sends the [`Entrance`](crate::Entrance).
    pub fn admit(&self, client: &Channel) -> io::Result<()> {
        client.send(&self.namespaces.len())?;
        #[cfg(target_os = "linux")]
        if !self.namespaces.is_empty() {
            client.send_descriptors(&self.namespaces)?;
        }
        Ok(())
    }

    /// Waits until programs see all that the overlay has reported as changed.
    pub fn wait_until_fresh(&self) {
        (self.barrier)();
    }

    /// Starts to fetch what the next command would have to ask for again.
    pub fn warm_up(&self) {
        (self.restat)();
    }

    /// For a process that is about to end, and with it any namespaces.
    pub fn unmount(&self) -> Result<()> {
        if self.namespaces.is_empty() { Self::clear(&self.mountpoint) } else { Ok(()) }
    }

    /// Removes `mountpoint`, with what a server that was killed has left on it.
    pub fn clear(mountpoint: &Path) -> Result<()> {
        for _ in mount_table()?.iter().filter(|entry| entry.mountpoint == mountpoint) {
            let unmounted = plyfs_fusefs::unmount(mountpoint, IfBusy::Detach);
            unmounted.with_context(|| format!("cannot unmount {mountpoint:?}"))?;
        }
        match fs::remove_dir(mountpoint) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {mountpoint:?}")),
        }
    }
}
