//! Serves a plyfs overlay over FUSE.
//!
//! This crate only translates. It lets the kernel cache everything for ever and never asks to be
//! told of an `open`, so that work on files already seen sends no request at all. On macOS, and
//! with the engine's feature `portable`, it does without both and checks permissions itself.

mod adapter;
mod backlog;
#[cfg(target_os = "linux")]
mod connection;
mod convert;
#[cfg(target_os = "linux")]
mod courier;
mod invalidation;
mod mount;
#[cfg_attr(target_os = "macos", path = "unpaced.rs")]
mod pacing;
mod portable;
mod reading;
#[cfg(target_os = "linux")]
mod scout;
mod seeking;
mod serving;
mod sys;
mod unmount;

#[cfg(target_os = "linux")]
pub use connection::connect;
pub use mount::Mount;
pub use plyfs_overlay::protocol::Requests;
pub use unmount::{IfBusy, unmount};
