//! An image, mounted once in a remote snapshot's folder for all the containers on it.
//!
//! A FUSE server shows it while it is arriving, and the kernel after that. Neither needs this
//! process, so a mount that is already there is taken over.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use plyfs_host::MountEntry;
use plyfs_image_store::{Image, Store};
use plyfs_overlay::is_real_root;
use plyfs_server::Unwritten;
use rustix::io::Errno;

use crate::folder::{Folder, detach_below};

/// Two places, since containers that began on the first keep it.
const LAZY: &str = "lazy";
const WHOLE: &str = "whole";

/// Where `image` shows. `program` is plyfs.
pub(crate) fn mount(
    program: &Path,
    store: &Store,
    image: &Image,
    folder: &Folder,
) -> Result<PathBuf> {
    let place = folder.0.join(if image.is_lazy { LAZY } else { WHOLE });
    if is_mounted(&place)? {
        match rustix::fs::statfs(&place) {
            Err(Errno::NOTCONN | Errno::CONNABORTED) => {
                tracing::warn!("the server of {place:?} has gone; its containers need a restart");
                detach_below(&place)?;
            }
            answer => return Ok(answer.map(|_| place)?),
        }
    }
    fs::create_dir_all(&place)?;
    if !image.is_lazy && is_real_root() {
        match plyfs_kernel_overlay::mount_image(&Store::with_whole_index(&image.files)?, &place) {
            Ok(()) => return Ok(place),
            Err(error) => {
                tracing::warn!("using FUSE, since the kernel cannot mount EROFS: {error}")
            }
        }
    }
    let mut server = Command::new(program);
    server.arg0("plyfs").args(["mount", "--backend=fuse", "--options=suid,dev,allow_other"]);
    server.args(["--image", &image.files.name, "--store"]).arg(store.path()).arg(&place);
    let ended = server.stdin(Stdio::null()).output();
    let ended = ended.with_context(|| format!("cannot run {program:?}"))?;
    ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim_end());
    Ok(place)
}

/// Unmounts the image in `folder`.
pub(crate) fn release(folder: &Folder) -> Result<()> {
    release_lazy(folder).and_then(|()| unmount(&folder.0.join(WHOLE)))
}

/// Ends the server of an image that was still arriving, so that the cache's limit can evict it. A
/// whole image stays mounted, with its caches warm for the next container.
pub(crate) fn release_lazy(folder: &Folder) -> Result<()> {
    unmount(&folder.0.join(LAZY))
}

/// Waits for its server too, which would keep the image from being pruned.
fn unmount(place: &Path) -> Result<()> {
    if is_mounted(place)?
        && let Err(error) = plyfs_server::unmount(place, Unwritten::Leave)
    {
        // It is the kernel's mount, or a busy one.
        tracing::debug!("{error:#}");
        detach_below(place)?;
    }
    Ok(())
}

/// Asks no server, and reads no mount table, which is long on a full node.
fn is_mounted(place: &Path) -> Result<bool> {
    match MountEntry::device_of(place) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
        device => Ok(device? != MountEntry::device_of(place.parent().unwrap_or(place))?),
    }
}
