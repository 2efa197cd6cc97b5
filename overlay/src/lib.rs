//! The plyfs engine: a layer index under one writable layer.
//!
//! An [`Overlay`] answers the requests of a filesystem client, such as the kernel's FUSE driver, in
//! terms of [`NodeId`]s. It holds every rule of overlay semantics, and leaves an upper layer that
//! kernel overlayfs reads the same way.
//!
//! Each module uses only those above it in this table.
//!
//! | Module | Its job |
//! |---|---|
//! | `sys` | system calls that differ between platforms |
//! | `posix` | modes, ACLs and who may do what |
//! | `options` | the [`Config`], and what it asks of the engine |
//! | `work` | staging files in the work folder |
//! | `inode` | the nodes in use, and inode numbers |
//! | `upper` | single steps on the upper layer, and recovery after a crash |
//! | `tree` | lookups, locks and descriptors in the merged tree |
//! | `records` | what the view took from the lowers |
//! | `copy_up` | copy-up, by the `Writer` that each change is given |
//! | `overlay` | the facade that joins these parts |
//! | `ops` | a filesystem's operations |
//! | `changes` | listing and checking what the upper layer changes |
//! | `apply` | moving those changes into the top lower folder |
//! | `pause` | holding the writers, to seal the upper layer or drop a part of it |

mod apply;
mod changes;
mod copy_up;
#[cfg(test)]
mod fuzz;
mod inode;
mod ops;
mod options;
mod overlay;
mod pause;
mod posix;
mod records;
mod sys;
mod tree;
mod upper;
mod work;

pub use changes::{Bases, Change, ChangeKind, ChangeSet, Finding, Flaw, Paths, Side, Step, check};
#[doc(hidden)]
pub use changes::{Basis, LayerSize, Original, Part, Settlement, Settlements, visit_ids};
pub use inode::NodeId;
#[doc(hidden)]
pub use ops::ReadOrder;
pub use ops::{DirEntry, NewFile, RenameMode, Seek, Space, WayBack, XattrMode};
pub use options::{
    ClientIds, Config, ConfigError, IdMap, IdRange, MountFlags, RedirectDir, Role, is_real_root,
};
pub use overlay::{Counters, Overlay};
#[doc(hidden)]
pub use pause::{Dropped, Pause};
#[doc(hidden)]
pub use plyfs_host::PORTABLE;
pub use plyfs_layer_index::{
    Device, Error, FileKind, ImageFiles, Metadata, Result, StatOverride, Timestamp,
};
pub use posix::{AttributeChange, Caller, EXECUTE, READ, Rights, WRITE, granted_to_root};
#[doc(hidden)]
pub use records::originals::LARGEST_MERGED;
pub use sys::{NewTime, catch_panic, give_memory_back, unless_abandoned, work_for};
pub use tree::{Found, Stale};
pub use upper::{OpenError, resemble, stand_for, sync_tree, visit_layer};
