//! The filesystem under the layers: a tmpfs, or an ext4 image whose power can be cut.

use std::fs::File;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

use crate::sys;

pub(crate) const DISK: &str = "/run/disk";
pub(crate) const PLYFS: &str = "/run/plyfs-under-test";
const IMAGE: &str = "/run/image";

pub(crate) fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

pub(crate) fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", script]);
    command
}

/// Enters a mount namespace in which a plain user can run `plyfs` and open `/dev/fuse`.
pub(crate) fn isolate(plyfs: &std::path::Path) -> Result<()> {
    let program = std::fs::read(plyfs).with_context(|| format!("cannot read {plyfs:?}"))?;
    sys::unshare_mounts().context("cannot make a mount namespace: run this as root")?;
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    rustix::mount::mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), None)?;
    std::env::set_current_dir("/run")?;
    rustix::process::umask(0o022.into());
    std::fs::write(PLYFS, program)?;
    run(&mut shell(&format!(
        "chmod 755 {PLYFS}; mkdir {DISK} merged; chmod 777 merged
         mknod -m 666 fuse c 10 229; mount --bind fuse /dev/fuse"
    )))
}

/// Puts a fresh ext4 image under the layers.
pub(crate) fn use_image() -> Result<()> {
    run(Command::new("mkfs.ext4").args(["-q", "-b4096", "-Elazy_itable_init=0", IMAGE, "32M"]))?;
    mount_image()
}

fn mount_image() -> Result<()> {
    // Without ext4's own flush on rename, which would hide a missing sync.
    run(Command::new("mount").args(["-text4", "-oloop,noauto_da_alloc,commit=600", IMAGE, DISK]))
}

/// Loses all that was not synced. With `names_survive` the journal is committed first, so names and
/// attributes are on the disk and their data is not: the worst case for a rename.
pub(crate) fn cut_power(names_survive: bool) -> Result<()> {
    if names_survive {
        File::create(format!("{DISK}/commit"))?.sync_all()?;
    }
    Ok(sys::shut_down(File::open(DISK)?)?)
}

pub(crate) fn restore_power() -> Result<()> {
    rustix::mount::unmount(DISK, UnmountFlags::empty())?;
    mount_image()
}
