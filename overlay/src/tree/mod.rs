//! The merged tree: from a name to its node, and from a node to its real files.
//!
//! A node that has a name is what a lookup of that name would find in the layers, also after the
//! lower ones have changed. `locking` gives the lock order.

mod client_ids;
mod freeze;
mod handles;
mod live;
mod locking;
mod lookup;
mod metadata;
mod names;
mod open;
mod refresh;
mod restack;
mod source;
mod stale;
mod whiteout_files;
mod xattr;

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};
use plyfs_host::Handle;
use plyfs_layer_index::{Index, Result};
use rustix::io::Errno;

use self::freeze::Freezer;
pub(crate) use self::freeze::Frozen;
pub(crate) use self::handles::require_file;
use self::live::Live;
pub(crate) use self::locking::{Dir, Locked};
pub use self::lookup::Found;
pub(crate) use self::lookup::{NAME_MAX, Slot, check_name};
pub(crate) use self::refresh::{Cause, Reports};
pub(crate) use self::source::{source_marker, source_path};
use self::stale::Observer;
pub use self::stale::Stale;
use crate::inode::{Inodes, Node};
use crate::options::Policy;
use crate::upper::Upper;

/// The layers, merged. It can find and open any file, but has no means to copy one up.
pub(crate) struct Tree {
    pub(crate) index: Index,
    pub(crate) inodes: Inodes,
    pub(crate) policy: Policy,
    pub(crate) freezer: Freezer,
    root: Arc<Node>,
    upper: Option<Upper>,
    /// Set if the lower folders change while they are in use.
    live: Option<Live>,
    renaming: Mutex<()>,
    /// Shared from looking at an upper file until its node can be found.
    identifying: RwLock<()>,
    /// Each removed file that holds a descriptor holds a clone.
    pins: Arc<()>,
    most_pins: usize,
    observer: OnceLock<Observer>,
    /// The roots of sealed layers that have left the stack.
    retired: Mutex<Vec<Weak<Handle>>>,
    /// Keeps the process's descriptor table at its full size.
    _last_descriptor: Option<OwnedFd>,
}

impl Tree {
    pub(crate) fn root(&self) -> &Arc<Node> {
        &self.root
    }

    /// Fails with `EROFS` if there is none.
    pub(crate) fn upper(&self) -> Result<&Upper> {
        Ok(self.upper.as_ref().ok_or(Errno::ROFS)?)
    }

    pub(crate) fn is_live(&self) -> bool {
        self.live.is_some()
    }
}
