//! What the adapter asks of the platform.

mod mapping;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod platform;

pub(crate) use mapping::Mapping;
pub(crate) use platform::*;
