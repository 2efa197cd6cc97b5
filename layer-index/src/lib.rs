//! A stack of lower layers as one merged read-only tree.
//!
//! An [`Index`] walks nothing when it is opened. Each directory is merged on first use and stays
//! merged for as long as its [`Entry`] is held, so a lookup costs the same at any number of layers.
//! Nothing here ever writes to a layer, follows a symlink in one, or leaves one.
//!
//! Each of `markers`, `source`, `tree` and `index` uses only those before it.

#[cfg(test)]
mod fuzz;
mod index;
#[doc(hidden)]
pub mod markers;
mod source;
mod tree;

pub use index::Index;
pub use markers::{Namespace, Rules, StatOverride};
#[doc(hidden)]
pub use markers::{oci as oci_markers, stored_stat};
pub use plyfs_host::{Device, Error, FileKind, Metadata, Result, Timestamp};
#[doc(hidden)]
pub use source::Provider;
pub use source::{ImageFiles, Layers};
pub use tree::Entry;
#[doc(hidden)]
pub use tree::Version;
