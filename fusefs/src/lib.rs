//! Serves a plyfs overlay over FUSE.
//!
//! This crate only translates. It lets the kernel cache everything for ever and never asks to be
//! told of an `open`, so that work on files already seen sends no request at all.

mod adapter;
mod convert;
mod courier;
mod mount;
mod pacing;
mod serving;
mod sys;

pub use mount::Mount;
pub use plyfs_overlay::protocol::Requests;
