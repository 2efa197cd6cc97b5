//! What a mount asks of the platform.

mod client;
mod mapping;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod platform;
#[cfg(target_os = "linux")]
mod revocable;

pub(crate) use client::*;
pub(crate) use mapping::Mapping;
pub(crate) use platform::*;
#[cfg(target_os = "linux")]
pub(crate) use revocable::Revocable;

/// What to do if programs still use a mount.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfBusy {
    /// Fail with [`std::io::ErrorKind::ResourceBusy`].
    Fail,
    /// Take it out of the tree all the same.
    Detach,
}
