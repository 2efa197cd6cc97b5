//! The system calls that plyfs makes, behind one interface for Linux and macOS. Of this crate, only
//! the types that `plyfs-overlay` exports are stable.
//!
//! Nothing reached from a [`Handle`] lies outside it, and nothing here knows what an overlay means.

mod error;
mod files;
mod metadata;
mod mounts;
#[cfg(target_os = "linux")]
mod socket;
pub mod sys;
pub mod terminal;

pub use error::{Error, Result};
pub use files::*;
pub use metadata::{Device, FileKind, Metadata, Timestamp};
pub use mounts::{MountEntry, mount_table};
#[cfg(target_os = "linux")]
pub use socket::Socket;
