//! A view that is mounted on a temporary folder, beside the real files, which are read-only.
//!
//! The command starts in the view, and its `HOME` and `TMPDIR` lead there. This process serves it.

#[cfg(target_os = "linux")]
mod attribute_guard;
#[cfg_attr(target_os = "linux", path = "landlock.rs")]
#[cfg_attr(target_os = "macos", path = "seatbelt.rs")]
mod confinement;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use plyfs_fusefs::{IfBusy, Mount};
use plyfs_overlay::{Config, PORTABLE};

use crate::services::reachable_sockets;
use crate::{Backend, Command, Ending, Entrance, Failure, Network, OpenOverlay, Sandbox, View};
use confinement::Confined;

/// How long a server gets to end after its unmount. Any program of the user can keep it busy.
const PATIENCE: Duration = Duration::from_secs(2);
/// Besides `TMPDIR`, the variables that are made to lead into the view.
const HOMES: [&str; 5] =
    ["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"];

/// What a confined command may still reach.
struct Limits {
    /// The view and the allowed paths.
    writable: Vec<PathBuf>,
    sockets: Vec<PathBuf>,
    network: Network,
}

/// In the order in which they end.
pub(crate) struct Waiting {
    confined: Confined,
    mounts: Mounts,
}

impl Waiting {
    pub(crate) fn run(self, meanwhile: impl FnOnce()) -> Result<Ending> {
        let Self { confined, mut mounts } = self;
        let ending = confined.run(meanwhile);
        mounts.unmount()?;
        ending
    }
}

pub(crate) fn prepare(sandbox: &Sandbox<'_>, backend: Backend) -> Result<Waiting, Failure> {
    let Backend::Fuse(open) = backend else {
        return Err(Failure::Unavailable(anyhow!(
            "kernel overlayfs needs a Linux mount namespace"
        )));
    };
    let (command, limits) =
        lead_into_view(sandbox, sandbox.scratch.mountpoints()).map_err(Failure::Unavailable)?;
    // First, since it may fork.
    let confined = Confined::prepare(command, limits).map_err(Failure::Unavailable)?;
    let mut mounts = Mounts(Vec::new());
    let mut overlays: Vec<_> = sandbox.view.overlays().into_iter().cloned().collect();
    if let View::Machine { folder, own: Some(_), .. } = sandbox.view {
        // `fusermount3` cannot mount one on the other, and only one may hold the folder.
        overlays[0].hidden.push(folder.into());
    }
    for (config, mountpoint) in overlays.into_iter().zip(sandbox.scratch.mountpoints()) {
        mounts.add(config, &mountpoint, open)?;
    }
    Ok(Waiting { confined, mounts })
}

pub(crate) fn join(sandbox: &Sandbox<'_>, entrance: &Entrance) -> Result<Waiting> {
    let mountpoints = [&entrance.mountpoint; 2].map(Into::into);
    let (mut command, mut limits) = lead_into_view(sandbox, mountpoints)?;
    limits.sockets.push(entrance.socket.clone());
    command.environment.push((Entrance::SOCKET_VARIABLE.into(), entrance.socket.clone().into()));
    Ok(Waiting { confined: Confined::prepare(command, limits)?, mounts: Mounts(Vec::new()) })
}

/// Where `view`, which shows the folder `top`, has the real `path`.
fn inside(view: &Path, path: &Path, top: &Path) -> PathBuf {
    view.components().chain(path.components().skip(top.components().count())).collect()
}

fn lead_into_view(sandbox: &Sandbox<'_>, mountpoints: [PathBuf; 2]) -> Result<(Command, Limits)> {
    let mut command = sandbox.command.clone();
    let [view, folders_view] = &mountpoints;
    let mut writable = [&mountpoints[..sandbox.view.overlays().len()], sandbox.allowed].concat();
    let (top, folder) = match sandbox.view {
        View::Machine { folder, .. } => (Path::new("/"), folder),
        View::Folder(config) => (config.lowers[0].as_path(), config.lowers[0].as_path()),
        View::Image(_) => bail!("an image can be the root only in a mount namespace"),
    };
    let meets_allowed = |place: &Path| {
        sandbox.allowed.iter().any(|path| path.starts_with(place) || place.starts_with(path))
    };
    ensure!(
        !meets_allowed(folder),
        "without a mount namespace, an allowed path can be neither inside {folder:?} nor above it"
    );
    let lead = |path: &Path| match sandbox.view {
        View::Machine { own: Some(_), .. } if path.starts_with(folder) => {
            inside(folders_view, path, folder)
        }
        _ => inside(view, path, top),
    };
    command.folder = lead(&command.folder);
    let mut moved = vec![("PWD", command.folder.clone())];
    if let View::Folder(_) = sandbox.view {
        let temporary = sandbox.scratch.folder("tmp")?;
        writable.push(temporary.clone());
        moved.push(("TMPDIR", temporary));
    } else {
        let temporary = command.place("TMPDIR").or_else(|| Path::new("/tmp").canonicalize().ok());
        let places = HOMES.map(|name| (name, command.place(name)));
        for (name, place) in places.into_iter().chain([("TMPDIR", temporary)]) {
            // Through the view, writes to an allowed path would be held.
            let place = place.filter(|place| !meets_allowed(place));
            moved.extend(place.map(|place| (name, lead(&place))));
        }
    }
    command.environment.extend(moved.into_iter().map(|(name, path)| (name.into(), path.into())));
    Ok((
        command,
        Limits { writable, sockets: reachable_sockets(sandbox), network: sandbox.network },
    ))
}

/// Each with the outcome of its server.
struct Mounts(Vec<(PathBuf, Receiver<io::Result<()>>)>);

impl Mounts {
    fn add(
        &mut self,
        mut config: Config,
        mountpoint: &Path,
        open: OpenOverlay,
    ) -> Result<(), Failure> {
        (config.live_lowers, config.flags.dev) = (!PORTABLE, Some(false));
        fs::create_dir_all(mountpoint).map_err(|error| Failure::Unavailable(error.into()))?;
        let overlay = open(&config).map_err(|error| Failure::BadInput(error.into()))?;
        let (finished, served) = mpsc::channel();
        let started = Mount::new(Arc::new(overlay), &config, mountpoint).and_then(|mount| {
            let server = thread::Builder::new().name("serve".into());
            server.spawn(move || drop(finished.send(mount.serve())))
        });
        started
            .map_err(|error| Failure::Unavailable(anyhow!("{}", error.to_string().trim_end())))?;
        self.0.push((mountpoint.into(), served));
        Ok(())
    }

    fn unmount(&mut self) -> Result<()> {
        while let Some((mountpoint, served)) = self.0.pop() {
            let unmounted = plyfs_fusefs::unmount(&mountpoint, IfBusy::Detach);
            unmounted.with_context(|| format!("cannot unmount {mountpoint:?}"))?;
            match served.recv_timeout(PATIENCE) {
                Ok(served) => served.context("the view's server failed")?,
                Err(_) => tracing::warn!("other programs still use the view, which they now lose"),
            }
        }
        Ok(())
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        if let Err(error) = self.unmount() {
            tracing::warn!("{error:#}");
        }
    }
}
