//! FUSE for a plyfs overlay: the handlers of its requests, and the transport that mounts it.
//!
//! ```text
//! mount/      /dev/fuse and macOS, through fuser      (plyfs-virtiofs is the third transport)
//! workers/    which thread takes a mount's next request
//! nfs/        what an NFS client needs besides the handlers
//! handlers/   what each request does, and what a client may cache
//! portable/   the work that Linux does for a server and macOS does not
//! protocol/   requests and replies, in no transport's form
//! ```
//!
//! Each uses only those below it. A transport decodes a request, has the handlers answer it, and
//! encodes the reply. The rules of overlay semantics are the engine's.

#[doc(hidden)]
pub mod handlers;
#[cfg(feature = "mount")]
mod mount;
#[cfg(feature = "mount")]
#[doc(hidden)]
pub mod nfs;
#[doc(hidden)]
pub mod portable;
#[doc(hidden)]
pub mod protocol;
#[cfg(feature = "mount")]
mod sys;
#[cfg(feature = "mount")]
#[cfg_attr(target_os = "macos", path = "workers/macos.rs")]
mod workers;

#[cfg(all(feature = "mount", target_os = "linux"))]
pub use mount::connect;
pub use {handlers::Cache, protocol::Requests};
#[cfg(feature = "mount")]
pub use {mount::Mount, mount::unmount, sys::IfBusy};
