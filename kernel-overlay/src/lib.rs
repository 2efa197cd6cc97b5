//! Probes and mounts kernel overlayfs from a plyfs configuration.
//!
//! The kernel turns some options off with no more than a line in its log. Here such a mount
//! fails instead: what is known to be dropped is refused first, and the rest is read back.

mod attach;
mod claim;
mod error;
mod image;
mod options;
mod table;
mod verify;

use std::path::Path;

use plyfs_overlay::Config;
use rustix::io::Errno;
use rustix::mount::{FsOpenFlags, UnmountFlags, fsopen, unmount};
use rustix::thread::{CapabilitySet, capabilities};

pub use claim::{Claim, refuse_if_mounted};
pub use error::Error;
pub use image::ImageLower;
pub use table::{MountEntry, mount_table};

/// The source that the mount table shows for mounts made here.
pub const SOURCE: &str = "plyfs";

/// Says whether this process may mount kernel overlayfs, without mounting anything.
pub fn probe() -> Result<(), Error> {
    match fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC) {
        Ok(_) => Ok(()),
        Err(Errno::NODEV) => Err(Error::NoDriver),
        // An old kernel or a seccomp filter may still allow mount(2).
        Err(_) if is_admin() => Ok(()),
        Err(_) => Err(Error::NotPermitted),
    }
}

/// Mounts `config` on the canonical path `mountpoint`.
///
/// `config` must come from [`Config::checked`], and its upper and work folder must exist. As real
/// root, `redirect_dir` defaults to `on`, so that renaming a lower directory succeeds.
pub fn mount(config: &Config, mountpoint: &Path) -> Result<Claim, Error> {
    probe()?;
    let features = options::features(config)?;
    let claim = Claim::take(config)?;
    attach::attach(config, &features, mountpoint)?;
    if let Err(error) = verify::verify(config, &features, mountpoint) {
        unmount(mountpoint, UnmountFlags::DETACH).map_err(Error::io("unmount", mountpoint))?;
        return Err(error);
    }
    Ok(claim)
}

fn is_admin() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}
