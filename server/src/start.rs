//! Starting a mount, and its server in the foreground or detached.
//!
//! The calling process mounts and only then forks, so every error reaches the user directly and
//! the command has nothing to wait for: the kernel queues requests until the child reads them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plyfs_host::{sys, terminal};
use plyfs_overlay::{Config, PORTABLE};
use plyfs_workspace::layers;

use crate::mounting::{Mounted, mount};
use crate::mounts::check_mountpoint;
use crate::{Backend, Report, relaunch};

/// Where the server runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Foreground,
    Background,
}

/// Where a server's messages go.
pub trait Output {
    /// Tells the user of the new mount.
    fn announce(&self, report: &Report) -> Result<()>;
    fn log_file(&self, config: &Config, mountpoint: &Path) -> Option<PathBuf>;
    /// From now on there is no stderr.
    fn detach(&self, log_file: Option<PathBuf>, mountpoint: &Path);
    /// Reports the error that ends the process.
    fn fatal(error: &anyhow::Error);
}

/// Checks and mounts `config`. A detached server returns from here too, once it has ended.
pub fn start<O: Output>(
    config: &Config,
    backends: &[Backend],
    mountpoint: &Path,
    place: Place,
    output: &O,
) -> Result<()> {
    let foreground = place == Place::Foreground;
    if PORTABLE && !foreground && !relaunch::is_second() {
        return relaunch::start_second();
    }
    let mut config = config.clone();
    layers::find_image(&mut config)?;
    layers::image::keep_owners(&mut config);
    let config = config.checked()?;
    let mountpoint = check_mountpoint(mountpoint)?;
    let mut log_file = None;
    if !foreground {
        sys::close_inherited_descriptors();
        log_file = output.log_file(&config, &mountpoint);
    }
    // From here on a signal must unmount, so it stays pending until someone waits for it.
    sys::stop_signals().thread_block()?;
    let mounted = mount(backends, &config, &mountpoint)?;
    let announce = |backend, pid, log: Option<&PathBuf>| {
        let mut report = Report::new(backend, &config, &mountpoint);
        (report.pid, report.log) = (pid, log.map(terminal::lossy));
        output.announce(&report)
    };
    match mounted {
        Mounted::Kernel(claim) => {
            drop(claim);
            announce(Backend::Kernel, None, None)?;
            match foreground {
                #[cfg(target_os = "linux")]
                true => crate::kernel::watch::watch_kernel_mount(&mountpoint),
                _ => Ok(()),
            }
        }
        Mounted::Fuse(server) if foreground => {
            announce(Backend::Fuse, Some(std::process::id()), None)?;
            server.serve(mountpoint, None, O::fatal)
        }
        #[cfg(target_os = "linux")]
        Mounted::Fuse(server) if !PORTABLE => match sys::fork() {
            Ok(Some(child)) => {
                // The child owns the mount now; dropping it here would unmount it.
                std::mem::forget(server);
                announce(Backend::Fuse, Some(child.as_raw_pid().unsigned_abs()), log_file.as_ref())
            }
            Ok(None) => {
                output.detach(log_file.clone(), &mountpoint);
                sys::leave_session().context("cannot detach the server")?;
                server.serve(mountpoint, log_file, O::fatal)
            }
            Err(error) => {
                drop(server);
                crate::mounts::detach_if_dead(&mountpoint)?;
                Err(error).context("cannot start the server process")
            }
        },
        Mounted::Fuse(server) => {
            announce(Backend::Fuse, Some(std::process::id()), log_file.as_ref())?;
            relaunch::release_first(sys::leave_session).context("cannot detach the server")?;
            output.detach(log_file.clone(), &mountpoint);
            server.serve(mountpoint, log_file, O::fatal)
        }
    }
}
