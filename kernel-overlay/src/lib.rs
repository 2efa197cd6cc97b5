//! Probes and mounts kernel overlayfs from a plyfs configuration.
//!
//! The kernel turns some options off with no more than a line in its log. Here such a mount
//! fails instead: what is known to be dropped is refused first, and the rest is read back.

#[cfg(target_os = "linux")]
mod attach;
#[cfg(target_os = "linux")]
mod claim;
mod error;
#[cfg(target_os = "linux")]
mod image;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(target_os = "linux")]
mod mounting;
#[cfg(target_os = "linux")]
mod options;
#[cfg(target_os = "linux")]
mod table;
#[cfg(target_os = "linux")]
mod verify;

pub use error::Error;
#[cfg(target_os = "macos")]
pub use macos::{Claim, layers_of, mount, probe, refuse_if_mounted};
#[cfg(target_os = "linux")]
pub use {
    claim::{Claim, refuse_if_mounted},
    image::{ImageLower, mount_image},
    mounting::{mount, probe},
    table::layers_of,
};

/// The source that the mount table shows for mounts made here.
pub const SOURCE: &str = "plyfs";
