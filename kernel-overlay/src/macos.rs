//! macOS has no overlayfs.

use std::path::Path;

use plyfs_host::MountEntry;
use plyfs_overlay::Config;

use crate::Error;

/// Only a kernel overlay shows its layers, so there are none.
pub fn layers_of(_: &MountEntry) -> Config {
    Config::default()
}

/// A hold on the upper of a kernel overlay, of which there is none.
#[derive(Debug)]
pub struct Claim {
    _locks: Vec<std::fs::File>,
}

/// Always fails with [`Error::NeedsLinux`].
pub fn probe() -> Result<(), Error> {
    Err(Error::NeedsLinux)
}

/// Always fails with [`Error::NeedsLinux`].
pub fn mount(_: &Config, _mountpoint: &Path) -> Result<Claim, Error> {
    Err(Error::NeedsLinux)
}

/// No kernel overlay can be using the layers.
pub fn refuse_if_mounted(_: &Config) -> Result<(), Error> {
    Ok(())
}
