//! `plyfs mount`.
//!
//! The calling process mounts and only then forks, so every error reaches the user directly and
//! the command has nothing to wait for: the kernel queues requests until the child reads them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use plyfs_host::MountEntry;
use plyfs_host::sys;
use plyfs_overlay::{Config, PORTABLE};

use super::relaunch;
use crate::backend::{self, Backend, Mounted};
use crate::cli::{Format, MountArgs};
use crate::mounts::{self, IfBusy};
use crate::report::Report;
use crate::server::{self, Server};
use crate::{image_layer, layers, log, output};

/// How long files that are still open keep working after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) fn mount(args: &MountArgs) -> Result<()> {
    let config = layers::configure(&args.overlay)?;
    start(&config, &args.overlay.backend, &args.mountpoint, args.foreground, args.format)
}

/// Checks and mounts `config`. A detached server returns from here too, once it has ended.
pub(super) fn start(
    config: &Config,
    backends: &[Backend],
    mountpoint: &Path,
    foreground: bool,
    format: Format,
) -> Result<()> {
    if PORTABLE && !foreground && !relaunch::is_second() {
        return relaunch::start_second();
    }
    let mut config = config.clone();
    layers::find_image(&mut config)?;
    image_layer::keep_owners(&mut config);
    let config = config.checked()?;
    let mountpoint = mounts::check_mountpoint(mountpoint)?;
    let mut log_file = None;
    if !foreground {
        sys::close_inherited_descriptors();
        log_file = log::choose_file(&config, &mountpoint);
    }
    // From here on a signal must unmount, so it stays pending until someone waits for it.
    sys::stop_signals().thread_block()?;
    let mounted = backend::mount(backends, &config, &mountpoint)?;
    let announce = |backend, pid, log: Option<&PathBuf>| {
        let mut report = Report::new(backend, &config, &mountpoint);
        (report.pid, report.log) = (pid, log.map(output::lossy));
        output::print(format, &report, "")
    };
    match mounted {
        Mounted::Kernel(claim) => {
            drop(claim);
            announce(Backend::Kernel, None, None)?;
            match foreground {
                #[cfg(target_os = "linux")]
                true => super::kernel_watch::watch_kernel_mount(&mountpoint),
                _ => Ok(()),
            }
        }
        Mounted::Fuse(server) if foreground => {
            announce(Backend::Fuse, Some(std::process::id()), None)?;
            serve(*server, mountpoint, None)
        }
        #[cfg(target_os = "linux")]
        Mounted::Fuse(server) if !PORTABLE => match sys::fork() {
            Ok(Some(child)) => {
                // The child owns the mount now; dropping it here would unmount it.
                std::mem::forget(server);
                announce(Backend::Fuse, Some(child.as_raw_pid().unsigned_abs()), log_file.as_ref())
            }
            Ok(None) => {
                log::detach(log_file.clone(), &mountpoint);
                sys::leave_session().context("cannot detach the server")?;
                serve(*server, mountpoint, log_file)
            }
            Err(error) => {
                drop(server);
                mounts::detach_if_dead(&mountpoint)?;
                Err(error).context("cannot start the server process")
            }
        },
        Mounted::Fuse(server) => {
            announce(Backend::Fuse, Some(std::process::id()), log_file.as_ref())?;
            relaunch::release_first(sys::leave_session).context("cannot detach the server")?;
            log::detach(log_file.clone(), &mountpoint);
            serve(*server, mountpoint, log_file)
        }
    }
}

fn serve(server: Server, mountpoint: PathBuf, log_file: Option<PathBuf>) -> Result<()> {
    std::env::set_current_dir("/").context("cannot leave the current folder")?;
    let (device, jobs) = (server.device, server.jobs.clone());
    server::spawn("signals", move || {
        let unmounted = sys::stop_signals().wait().map_err(Into::into).and_then(|_| {
            match MountEntry::device_of(&mountpoint).is_ok_and(|shown| shown == device) {
                true => mounts::unmount(&mountpoint, Backend::Fuse, IfBusy::Detach),
                // Already detached, or covered by a mount that is not ours to remove.
                false => Ok(()),
            }
        });
        if let Err(error) = &unmounted {
            log::fatal(error);
        }
        // The main thread ends the process sooner, unless programs still use the mount.
        // A job that is running ends first, and has that time to send its answer.
        drop(jobs.write());
        std::thread::sleep(GRACE);
        let _no_jobs = jobs.write();
        tracing::warn!("stopping while the mount is still in use");
        std::process::exit(unmounted.is_err().into());
    })?;
    server.serve(log_file)
}
