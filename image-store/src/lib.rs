//! OCI images, kept so that they can be mounted without unpacking. Start at [`Store`].
//!
//! Each error's message names what failed and why, and is meant for users.
//!
//! Each of `oci`, `layer`, `destination`, `registry`, `source`, `store` and `vm` uses only those
//! before it.

mod destination;
mod disk;
mod error;
#[cfg(test)]
mod fuzz;
mod layer;
mod location;
mod lock;
mod oci;
mod parallel;
#[cfg(feature = "registry")]
mod registry;
mod source;
mod store;
mod transfer;
mod vm;

pub use layer::unpack::Owners;
pub use oci::{Instruction, Platform, Process};
pub use store::Store;
pub use store::catalog::{Image, Summary};
pub use store::commit::Commit;
pub use store::export::Exported;
pub use store::import::Imported;
pub use store::inspect::{Details, HistoryEntry};
#[cfg(feature = "registry")]
pub use store::lazy::{cache::LazyCounters, orders::fetch_with_this_program, pull::RemoteImage};
pub use store::prune::Pruned;
#[cfg(feature = "registry")]
pub use store::pull::{Pulled, WholeLayer};
#[cfg(feature = "registry")]
pub use store::push::Pushed;
pub use store::reads::record_reads;
pub use store::step_key::StepKey;
pub use store::steps::{CacheLimits, Lookup, StepClaim};
pub use store::unpacked::Unpacked;
pub use store::verify::Damage;
pub use transfer::{Progress, Transfer};
pub use vm::{DiskFormat, DiskOptions, Disks, GuestDisk, Privileges};
