//! Serves a plyfs overlay to virtual machines over virtiofs.
//!
//! An [`Adapter`] answers the requests in a guest's virtqueues, and is all that a VMM in the same
//! process needs: see `examples/embed.rs`. [`device`] offers one to another process, as a
//! vhost-user-fs device. Nothing that the guest sends is trusted. What each request does is decided
//! by the handlers of `plyfs-fusefs`, as it is for a mount.

mod adapter;
mod buffers;
#[cfg(target_os = "linux")]
pub mod device;
mod sys;

pub use adapter::{Adapter, Options};
pub use plyfs_fusefs::{Cache, Requests};
pub use {virtio_queue, vm_memory};
