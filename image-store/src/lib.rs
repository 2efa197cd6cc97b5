//! OCI images, kept so that they can be mounted without unpacking. Start at [`Store`].
//!
//! Each error's message names what failed and why, and is meant for users.

mod carried;
mod catalog;
mod commit;
mod config;
mod date;
mod destination;
mod digest;
mod disk;
mod error;
mod export;
#[cfg(test)]
mod fuzz;
mod go_json;
mod import;
mod layer;
mod location;
mod lock;
mod manifest;
mod merge;
mod parallel;
mod pins;
mod platform;
mod prune;
#[cfg(feature = "registry")]
mod registry;
mod source;
mod staging;
mod store;
mod transfer;
mod unpacked;
mod verify;
mod vm;

pub use catalog::{Image, Summary};
pub use commit::Commit;
pub use config::Process;
pub use export::Exported;
pub use import::Imported;
pub use platform::Platform;
pub use prune::Pruned;
pub use store::Store;
pub use transfer::{Progress, Transfer};
pub use unpacked::Unpacked;
pub use verify::Damage;
pub use vm::{DiskFormat, DiskOptions, Disks};
