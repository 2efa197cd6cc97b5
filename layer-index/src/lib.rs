//! A stack of lower layers as one merged read-only tree.
//!
//! An [`Index`] walks nothing when it is opened. Each directory is merged on first use and stays
//! merged for as long as its [`Entry`] is held, so a lookup costs the same at any number of layers.
//! Nothing here ever writes to a layer, follows a symlink in one, or leaves one.

mod ahead;
mod entry;
mod folder;
#[cfg(test)]
mod fuzz;
mod image_layer;
mod index;
mod listing;
mod live;
#[doc(hidden)]
pub mod markers;
#[doc(hidden)]
pub mod oci_markers;
mod rules;
mod search;
#[doc(hidden)]
pub mod stored_stat;
mod xattr_names;

pub use entry::Entry;
pub use image_layer::ImageFiles;
pub use index::{Index, Layers};
#[doc(hidden)]
pub use live::Version;
pub use markers::Namespace;
pub use plyfs_host::{Device, Error, FileKind, Metadata, Result, Timestamp};
pub use rules::{Rules, StatOverride};
#[doc(hidden)]
pub use {plyfs_erofs as erofs, plyfs_host as host};
