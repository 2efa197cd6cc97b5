//! The kernel backend, which needs no process once it is mounted.

#[cfg(target_os = "linux")]
mod image;
#[cfg(target_os = "linux")]
pub(crate) mod watch;

use std::path::Path;

use anyhow::Result;
use plyfs_kernel_overlay::{self as kernel, Claim};
use plyfs_overlay::Config;

pub fn mount_kernel(config: &Config, mountpoint: &Path) -> Result<Claim> {
    match &config.image {
        #[cfg(target_os = "linux")]
        Some(image) => image::mount_kernel(config, image, mountpoint),
        _ => Ok(kernel::mount(config, mountpoint)?),
    }
}
