//! The life of a mount: choosing its backend, serving it, asking things of it, and taking it away.
//!
//! A [`Job`] runs the same code in a live mount's server as on layers that nobody has mounted, and a
//! server never ends in the middle of one. Not a stable interface.
#![expect(missing_docs, reason = "only plyfs uses this crate, and plain names need none")]

mod backend;
mod control;
mod fuse_server;
mod job;
mod kernel;
mod mounting;
mod mounts;
mod probe;
mod relaunch;
mod report;
mod start;
mod status;
mod target;
mod unmount;

pub use backend::{Backend, first_working, unmarking_on_failure};
pub use fuse_server::{Server, spawn};
pub use job::{Job, Outcome};
pub use kernel::mount_kernel;
pub use mounting::{Mounted, mount};
pub use probe::probe_fuse;
pub use report::{Activity, Report, State};
pub use start::{Output, Place, start};
pub use status::{status_of, status_of_all};
pub use target::Target;
pub use unmount::{Unmounted, Unwritten, unmount};
