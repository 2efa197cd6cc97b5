//! Probing, and the steps of a mount in their order.

use std::path::Path;

use plyfs_overlay::Config;
use rustix::io::Errno;
use rustix::mount::{FsOpenFlags, UnmountFlags, fsopen, unmount};

use crate::{Claim, Error, attach, options, verify};

/// Says whether this process may mount kernel overlayfs, without mounting anything.
pub fn probe() -> Result<(), Error> {
    match fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC) {
        Ok(_) => Ok(()),
        Err(Errno::NODEV) => Err(Error::NoDriver),
        // An old kernel or a seccomp filter may still allow mount(2).
        Err(_) if plyfs_host::sys::may_mount() => Ok(()),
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
