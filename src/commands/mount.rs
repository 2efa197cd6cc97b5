//! `plyfs mount`.
//!
//! The calling process mounts and only then forks, so every error reaches the user directly and
//! the command has nothing to wait for: the kernel queues requests until the child reads them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use plyfs_host::sys;
use plyfs_overlay::{Config, PORTABLE};
use plyfs_server::{self as server, Backend, Mounted, Report, relaunch};
use plyfs_workspace::layers;

use crate::args::OverlayArgs;
use crate::log;
use crate::output::{self, Format};

#[derive(Args)]
pub(crate) struct MountArgs {
    /// Stay in the foreground and log to stderr; SIGTERM unmounts
    #[arg(short, long)]
    pub foreground: bool,
    #[command(flatten)]
    pub overlay: OverlayArgs,
    #[command(flatten)]
    pub format: Format,
    /// The folder where the merged view appears
    pub mountpoint: PathBuf,
}

/// Where the server runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Foreground,
    Background,
}

pub(crate) fn mount(args: &MountArgs) -> Result<()> {
    let config = args.overlay.config()?;
    let place = if args.foreground { Place::Foreground } else { Place::Background };
    start(&config, &args.overlay.backend, &args.mountpoint, place, args.format)
}

/// Checks and mounts `config`. A detached server returns from here too, once it has ended.
pub(crate) fn start(
    config: &Config,
    backends: &[Backend],
    mountpoint: &Path,
    place: Place,
    format: Format,
) -> Result<()> {
    let foreground = place == Place::Foreground;
    if PORTABLE && !foreground && !relaunch::is_second() {
        return relaunch::start_second();
    }
    let mut config = config.clone();
    layers::find_image(&mut config)?;
    layers::image::keep_owners(&mut config);
    let config = config.checked()?;
    let mountpoint = server::check_mountpoint(mountpoint)?;
    let mut log_file = None;
    if !foreground {
        sys::close_inherited_descriptors();
        log_file = log::choose_file(&config, &mountpoint);
    }
    // From here on a signal must unmount, so it stays pending until someone waits for it.
    sys::stop_signals().thread_block()?;
    let mounted = server::mount(backends, &config, &mountpoint)?;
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
                true => server::watch_kernel_mount(&mountpoint),
                _ => Ok(()),
            }
        }
        Mounted::Fuse(server) if foreground => {
            announce(Backend::Fuse, Some(std::process::id()), None)?;
            server.serve(mountpoint, None, log::fatal)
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
                server.serve(mountpoint, log_file, log::fatal)
            }
            Err(error) => {
                drop(server);
                server::detach_if_dead(&mountpoint)?;
                Err(error).context("cannot start the server process")
            }
        },
        Mounted::Fuse(server) => {
            announce(Backend::Fuse, Some(std::process::id()), log_file.as_ref())?;
            relaunch::release_first(sys::leave_session).context("cannot detach the server")?;
            log::detach(log_file.clone(), &mountpoint);
            server.serve(mountpoint, log_file, log::fatal)
        }
    }
}
