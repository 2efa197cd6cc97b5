//! OCI images, kept so that they can be mounted without unpacking. Start at [`Store`].
//!
//! Each error's message names what failed and why, and is meant for users.

mod catalog;
mod commit;
mod config;
mod destination;
mod digest;
mod export;
mod import;
mod layer;
mod location;
mod manifest;
mod owners;
mod platform;
mod progress;
mod prune;
#[cfg(feature = "registry")]
mod registry;
mod source;
mod staging;
mod store;
mod support;
mod unpacked;
mod verify;
mod vm;

pub use catalog::{Image, Summary};
pub use commit::Commit;
pub use config::Process;
pub use export::Exported;
pub use import::Imported;
pub use platform::Platform;
pub use progress::{Progress, Transfer};
pub use prune::Pruned;
pub use store::Store;
pub use unpacked::Unpacked;
pub use verify::Damage;
pub use vm::{DiskFormat, DiskOptions, Disks};
