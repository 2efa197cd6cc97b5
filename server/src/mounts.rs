//! Finding and removing mounts, without sending their servers a request.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
pub(crate) use plyfs_fusefs::IfBusy;
use plyfs_host::MountEntry;
use rustix::io::Errno;

use crate::backend::Backend;
use crate::control::{Client, address};

const MAX_SYMLINKS: usize = 40;
/// There a call to a dead mount waits for minutes, so only the mount table is asked.
const IS_MACOS: bool = cfg!(target_os = "macos");

/// The backend that made `entry`, if one of ours could have.
pub(crate) fn backend_of(entry: &MountEntry) -> Option<Backend> {
    // The table does not say what macFUSE serves, so there a server's socket must.
    let has_socket = || address::names(entry.device).is_ok_and(|names| !names.is_empty());
    if entry.kind == "fuse.plyfs" || entry.kind == "macfuse" && has_socket() {
        Some(Backend::Fuse)
    } else {
        entry.is_kernel_overlay().then_some(Backend::Kernel)
    }
}

/// The overlay that is mounted on `given`.
pub(crate) fn find(given: &Path) -> Result<(MountEntry, Backend)> {
    let entry = resolve(given).and_then(|path| MountEntry::at(&path));
    let Some(entry) = entry.with_context(|| format!("cannot look at {given:?}"))? else {
        bail!("nothing is mounted on {given:?}; `plyfs status` lists the mounts");
    };
    let Some(backend) = backend_of(&entry) else {
        bail!("{given:?} is a {:?} mount, not an overlay", entry.kind);
    };
    Ok((entry, backend))
}

/// The canonical form of a folder to mount on.
pub(crate) fn check_mountpoint(given: &Path) -> Result<PathBuf> {
    let look = |path: PathBuf| match IS_MACOS && is_dead(&path) {
        true => Err(Errno::NOTCONN.into()),
        false => Ok((path.metadata()?, path)),
    };
    match resolve(given).and_then(look) {
        Ok((found, path)) if found.is_dir() && !is_dead(&path) => Ok(path),
        Ok((found, _)) if !found.is_dir() => {
            bail!("mountpoint {given:?} is not a directory; name a directory instead")
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("mountpoint {given:?} does not exist; create it or correct the path")
        }
        Err(error) if error.kind() != ErrorKind::NotConnected => {
            bail!("mountpoint {given:?} cannot be reached: {error}")
        }
        _ => bail!("{given:?} is a mount whose server has gone; clear it with `plyfs unmount`"),
    }
}

/// As `canonicalize`, but never looks at the last folder itself, which may be a dead mount.
fn resolve(given: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(given)?;
    for _ in 0..MAX_SYMLINKS {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return path.canonicalize();
        };
        let parent = parent.canonicalize()?;
        path = parent.join(name);
        if IS_MACOS && MountEntry::at(&path)?.is_some() {
            return Ok(path);
        }
        match path.read_link() {
            Ok(target) => path = parent.join(target),
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Ok(path),
            Err(error) => return Err(error),
        }
    }
    Err(Errno::LOOP.into())
}

/// Whether `mountpoint` is a FUSE mount whose server has gone. A live server gets one request.
pub(crate) fn is_dead(mountpoint: &Path) -> bool {
    if IS_MACOS {
        let ours = MountEntry::at(mountpoint).ok().flatten().filter(|at| backend_of(at).is_some());
        return ours.is_some_and(|entry| matches!(Client::find(&entry), Ok(None)));
    }
    let error = rustix::fs::statfs(mountpoint).err();
    matches!(error, Some(Errno::NOTCONN | Errno::CONNABORTED))
}

pub(crate) fn unmount(mountpoint: &Path, backend: Backend, if_busy: IfBusy) -> Result<()> {
    let outcome = match plyfs_fusefs::unmount(mountpoint, if_busy) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Err(anyhow!(
            "it is busy; leave it and close its files first (`{}` shows who uses it)",
            if IS_MACOS { "lsof" } else { "fuser -vm" }
        )),
        Err(_) if backend == Backend::Kernel && plyfs_kernel_overlay::probe().is_err() => {
            Err(anyhow!("only root may unmount kernel overlayfs"))
        }
        other => other.map_err(Into::into),
    };
    outcome.with_context(|| format!("cannot unmount {mountpoint:?}"))
}

pub(crate) fn detach_if_dead(mountpoint: &Path) -> Result<()> {
    match is_dead(mountpoint) {
        true => unmount(mountpoint, Backend::Fuse, IfBusy::Detach),
        false => Ok(()),
    }
}
