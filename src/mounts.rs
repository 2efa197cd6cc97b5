//! Finding and removing mounts, without sending their servers a request.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use plyfs_kernel_overlay::MountEntry;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::backend::Backend;

const MAX_SYMLINKS: usize = 40;

/// The backend that made `entry`, if one of ours could have.
pub(crate) fn backend_of(entry: &MountEntry) -> Option<Backend> {
    if entry.kind == "fuse.plyfs" {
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
    match resolve(given).and_then(|path| Ok((path.metadata()?, path))) {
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
    let error = rustix::fs::statfs(mountpoint).err();
    matches!(error, Some(Errno::NOTCONN | Errno::CONNABORTED))
}

/// What to do if programs still use a mount.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfBusy {
    Fail,
    /// Take it out of the tree all the same.
    Detach,
}

pub(crate) fn unmount(mountpoint: &Path, backend: Backend, if_busy: IfBusy) -> Result<()> {
    let mut flags = UnmountFlags::NOFOLLOW;
    flags.set(UnmountFlags::DETACH, if_busy == IfBusy::Detach);
    let outcome = match rustix::mount::unmount(mountpoint, flags) {
        Err(Errno::PERM) if backend == Backend::Fuse => fusermount(mountpoint, if_busy),
        Err(Errno::PERM) => Err(anyhow::anyhow!("only root may unmount kernel overlayfs")),
        Err(Errno::BUSY) => Err(anyhow::anyhow!(BUSY)),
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

const BUSY: &str = "it is busy; leave it and close its files first (`fuser -vm` shows who uses it)";

fn fusermount(mountpoint: &Path, if_busy: IfBusy) -> Result<()> {
    let output = Command::new("fusermount3")
        .arg("-u")
        .args((if_busy == IfBusy::Detach).then_some("-z"))
        .arg("--")
        .arg(mountpoint)
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output()
        .context("cannot run fusermount3; install the fuse3 package")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(!complaint.contains("resource busy"), BUSY);
    ensure!(output.status.success(), "{}", complaint.trim_end());
    Ok(())
}
