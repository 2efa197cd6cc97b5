//! A stack of lower layers as one merged read-only tree.
//!
//! An [`Index`] walks nothing when it is opened. Each directory is merged on first use and stays
//! merged for as long as its [`Entry`] is held, so a lookup costs the same at any number of layers.
//! Nothing here ever writes to a layer, follows a symlink in one, or leaves one.

mod ahead;
mod entry;
#[doc(hidden)]
pub mod erofs;
mod error;
mod folder;
#[cfg(test)]
mod fuzz;
#[doc(hidden)]
pub mod host;
mod image_layer;
mod index;
mod listing;
mod live;
#[doc(hidden)]
pub mod markers;
mod metadata;
#[doc(hidden)]
pub mod oci_markers;
mod rules;
mod search;
#[doc(hidden)]
pub mod stored_stat;
mod xattr_names;

pub use entry::Entry;
pub use error::{Error, Result};
pub use image_layer::ImageFiles;
pub use index::{Index, Layers};
#[doc(hidden)]
pub use live::Version;
pub use markers::Namespace;
pub use metadata::{Device, FileKind, Metadata, Timestamp};
pub use rules::{Rules, StatOverride};
