//! Serves a plyfs overlay over FUSE.
//!
//! This crate only translates. It lets the kernel cache everything for ever and never asks to be
//! told of an `open`, so that work on files already seen sends no request at all. On macOS, and
//! with the engine's feature `portable`, it does without both and checks permissions itself.

mod mount;
mod sys;
#[cfg_attr(target_os = "macos", path = "workers/macos.rs")]
mod workers;

#[cfg(target_os = "linux")]
pub use mount::connect;
pub use mount::{Mount, unmount};
pub use plyfs_overlay::protocol::Requests;
pub use sys::IfBusy;
