//! Unmounting, and waiting until the upper is free.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use plyfs_host::{MountEntry, mount_table, terminal};
use plyfs_kernel_overlay::layers_of;

use crate::backend::Backend;
use crate::control::Client;
use crate::mounts::{self, IfBusy};

/// How long a server gets to exit.
const PATIENCE: Duration = Duration::from_secs(10);

/// What becomes of the writes that have not reached the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unwritten {
    Leave,
    Sync,
}

pub struct Unmounted {
    pub mountpoint: PathBuf,
    pub backend: Backend,
    /// Whether its server had gone.
    pub dead: bool,
}

pub fn unmount(given: &Path, unwritten: Unwritten) -> Result<Unmounted> {
    let sync = unwritten == Unwritten::Sync;
    let (entry, backend) = mounts::find(given)?;
    let mountpoint = &entry.mountpoint;
    let server = match backend {
        Backend::Fuse => Client::find(&entry)?,
        Backend::Kernel => None,
    };
    let dead = backend == Backend::Fuse && server.is_none() && mounts::is_dead(mountpoint);
    // Before unmounting, since only the mount knows its upper.
    let to_sync = match sync && !dead {
        true => upper_of(&entry, server.as_ref())
            .with_context(|| format!("cannot sync {mountpoint:?}, so it stays mounted"))?,
        false => None,
    };

    // Our own working directory must not be what keeps it busy.
    std::env::set_current_dir("/").context("cannot leave the current folder")?;
    // Nobody can lose anything more in a dead mount.
    let if_busy = if dead { IfBusy::Detach } else { IfBusy::Fail };
    mounts::unmount(mountpoint, backend, if_busy)?;
    let released = server.map_or(Ok(()), |server| wait_for_release(&server, &entry));

    if let Some(upper) = &to_sync {
        plyfs_overlay::sync_tree(upper).with_context(|| format!("cannot sync {upper:?}"))?;
    }
    released?;
    ensure!(
        !(sync && dead),
        "cleared the dead mount {mountpoint:?}, but only its server knew which upper to sync; \
         run `sync -f UPPER`"
    );
    Ok(Unmounted { mountpoint: entry.mountpoint, backend, dead })
}

fn upper_of(entry: &MountEntry, server: Option<&Client>) -> Result<Option<PathBuf>> {
    match server {
        Some(server) => server.upper(),
        None if entry.is_kernel_overlay() => {
            let upper = layers_of(entry).upper;
            ensure!(
                upper.as_deref().is_none_or(Path::is_absolute),
                "it was mounted with a relative upperdir; leave out --sync and run `sync -f UPPER`"
            );
            Ok(upper)
        }
        None => bail!("its server is in another network namespace; run this command there"),
    }
}

fn wait_for_release(server: &Client, entry: &MountEntry) -> Result<()> {
    let mountpoint = &entry.mountpoint;
    let table = mount_table().context("cannot read the mount table")?;
    let same = |other: &&MountEntry| other.device == entry.device && other.kind == entry.kind;
    // A bind mount of ours, or a new mount that has taken over the device number.
    let bound = table.iter().find(same);
    while server.is_working() {
        server.wait_for_exit(PATIENCE / 100);
    }
    if server.wait_for_exit(if bound.is_some() { PATIENCE / 10 } else { PATIENCE }) {
        return Ok(());
    }
    match bound {
        Some(other) => {
            let other = &other.mountpoint;
            terminal::note(format_args!("it is still mounted on {other:?}"));
            Ok(())
        }
        None => bail!(
            "unmounted {mountpoint:?}, but its server still holds the upper, probably for a copy \
             of the mount in another mount namespace; unmount that too"
        ),
    }
}
