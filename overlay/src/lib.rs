//! The plyfs engine: a layer index under one writable layer.
//!
//! An [`Overlay`] answers the requests of a filesystem client, such as the kernel's FUSE driver, in
//! terms of [`NodeId`]s. It holds every rule of overlay semantics, and leaves an upper layer that
//! kernel overlayfs reads the same way.

mod acl;
mod apply;
mod attributes;
mod bases;
mod caller;
mod changes;
mod check;
mod client_ids;
mod config;
mod copy_data;
mod copy_up;
mod create;
mod data;
#[cfg(test)]
mod fuzz;
mod gate;
mod handles;
mod hard_links;
mod id_map;
mod kernel_index;
mod live;
mod locking;
mod lookup;
mod node;
mod node_table;
mod numbering;
mod open;
mod ordering;
mod overlay;
mod ownership;
mod places;
mod portable_format;
#[doc(hidden)]
pub mod protocol;
mod read_dir;
mod refresh;
mod remove;
mod rename;
mod subtree;
mod sys;
mod tide;
mod upper;
mod whiteout_files;
mod xattr;

pub use attributes::{AttributeChange, NewTime};
pub use bases::Bases;
pub use caller::Caller;
#[doc(hidden)]
pub use changes::visit_ids;
pub use changes::{Change, ChangeKind, ChangeSet, Side, Step};
pub use check::{Finding, Flaw, check};
pub use client_ids::ClientIds;
pub use config::{Config, ConfigError, MountFlags, RedirectDir, Role, is_real_root};
pub use create::NewFile;
pub use data::Seek;
pub use id_map::{IdMap, IdRange};
pub use lookup::Found;
pub use node_table::NodeId;
pub use open::OpenError;
pub use overlay::{Counters, Overlay, Space, Stale};
#[doc(hidden)]
pub use plyfs_layer_index::host::PORTABLE;
pub use plyfs_layer_index::{
    Device, Error, FileKind, ImageFiles, Metadata, Result, StatOverride, Timestamp,
};
pub use read_dir::DirEntry;
pub use rename::RenameMode;
pub use upper::{resemble, stand_for, sync_tree};
pub use xattr::XattrMode;
