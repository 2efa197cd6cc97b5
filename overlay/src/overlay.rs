//! The engine's state, and what concerns the overlay as a whole.

use std::ffi::OsStr;
use std::hash::RandomState;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use plyfs_layer_index::host::Handle;
use plyfs_layer_index::{Index, Result, Timestamp};
use rustix::io::Errno;

use crate::copy_up::Links;
use crate::inode::{Node, NodeId, NodeTable, Numbering};
use crate::ops::Arrivals;
use crate::options::Policy;
use crate::records::Recorder;
use crate::sys;
use crate::tree::{Gate, Live, NAME_MAX};
use crate::upper::Upper;

/// Lower layers under an optional writable one, as a tree of nodes.
///
/// Any number of threads may use it at once. It checks no permissions: the client does, from the
/// attributes and ACLs that it is given.
pub struct Overlay {
    pub(crate) gate: Gate,
    pub(crate) nodes: NodeTable,
    pub(crate) root: Arc<Node>,
    pub(crate) index: Index,
    pub(crate) upper: Option<Upper>,
    /// The topmost lower folder, outside the read-only view that the index has of it. Only
    /// [`apply`](Self::apply) uses it.
    pub(crate) apply_target: Option<Handle>,
    pub(crate) refreshed: Mutex<Timestamp>,
    pub(crate) recorder: Recorder,
    pub(crate) policy: Policy,
    /// Set if the lower folders change while they are in use.
    pub(crate) live: Option<Live>,
    pub(crate) numbering: Numbering,
    pub(crate) links: Links,
    pub(crate) arrivals: Arrivals,
    /// Held while a directory moves, so that ancestry can be relied on.
    pub(crate) renaming: Mutex<()>,
    /// Shared from looking at an upper file until its node can be found, and exclusive to link one,
    /// to remove its metacopy marker or to make it opaque. An outdated link count would give a file
    /// two nodes, and an outdated marker would bring back lower data or entries.
    pub(crate) identifying: RwLock<()>,
    /// Each removed file that holds a descriptor holds a clone.
    pub(crate) pins: Arc<()>,
    pub(crate) name_hasher: RandomState,
    pub(crate) copy_ups: AtomicU64,
    pub(crate) copied_bytes: AtomicU64,
    pub(crate) observer: OnceLock<Observer>,
    /// Keeps the process's descriptor table at its full size.
    pub(crate) _last_descriptor: Option<OwnedFd>,
}

type Observer = Box<dyn Fn(NodeId, Stale<'_>) + Send + Sync>;

/// What a client may have cached of a node, and cannot know to be out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stale<'a> {
    /// Its attributes, as those of the ancestors of a file that was copied up.
    Attributes,
    /// A directory's attributes and listing.
    Listing,
    /// A file's attributes and contents.
    Data,
    /// What a directory has, or lacks, under this name.
    Name(&'a OsStr),
    /// That a directory lacks this name.
    Absence(&'a OsStr),
}

/// What an overlay has done and holds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Counters {
    /// Files and directories copied up.
    pub copy_ups: u64,
    /// The bytes of data in them, holes excepted.
    pub copied_bytes: u64,
    /// Nodes that the client holds.
    pub nodes: u64,
    /// Descriptors open for those nodes.
    pub descriptors: u64,
}

/// The size and use of the filesystem that holds the topmost layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Space {
    /// The preferred size of a read or write.
    pub block_size: u64,
    /// The unit of the block counts.
    pub fragment_size: u64,
    /// All blocks.
    pub blocks: u64,
    /// Free blocks.
    pub blocks_free: u64,
    /// Free blocks that a plain user may take.
    pub blocks_available: u64,
    /// All inodes.
    pub inodes: u64,
    /// Free inodes.
    pub inodes_free: u64,
    /// The longest name, in bytes.
    pub name_max: u64,
}

impl Overlay {
    /// Drops `count` of the client's references to `id`. A removed file's data goes with the last.
    pub fn forget(&self, id: NodeId, count: u64) {
        if self.nodes.forget(id, count) {
            self.links.shrink();
            sys::memory::give_back();
        }
    }

    /// Drops all of the client's references, as when it has unmounted. No request may be running.
    pub fn forget_all(&self) {
        self.nodes.ids().into_iter().for_each(|id| self.forget(id, u64::MAX));
    }

    /// How many nodes the client holds, with the directories above them that it has forgotten.
    pub fn nodes_held(&self) -> u64 {
        self.nodes.alive() as u64
    }

    /// Counts a reference to an id that may name no node, for a client that is going to forget it.
    pub fn reserve(&self, id: NodeId) {
        self.nodes.reserve(id);
    }

    /// Has `observer` told whenever something goes [`Stale`]. Only the first observer counts.
    pub fn observe(&self, observer: impl Fn(NodeId, Stale<'_>) + Send + Sync + 'static) {
        self.observer.get_or_init(|| Box::new(observer));
    }

    /// Whether every change is refused.
    pub fn is_read_only(&self) -> bool {
        self.policy.read_only || self.upper.is_none()
    }

    /// Whether a change would now have to wait for a job, such as a commit.
    pub fn holds_changes(&self) -> bool {
        self.gate.holds_changes()
    }

    /// What this overlay has done and holds.
    pub fn counters(&self) -> Counters {
        Counters {
            copy_ups: self.copy_ups.load(Relaxed),
            copied_bytes: self.copied_bytes.load(Relaxed),
            nodes: self.nodes.len() as u64,
            descriptors: (self.index.descriptors().open() + Arc::strong_count(&self.pins) - 1)
                as u64,
        }
    }

    /// The answer to `statfs`.
    pub fn space(&self) -> Result<Space> {
        let space = match &self.upper {
            Some(upper) => rustix::fs::fstatvfs(&**upper.root())?,
            None => self.index.with_top(|top| rustix::fs::fstatvfs(top))??,
        };
        Ok(Space {
            block_size: space.f_bsize,
            fragment_size: space.f_frsize,
            blocks: space.f_blocks,
            blocks_free: space.f_bfree,
            blocks_available: space.f_bavail,
            inodes: space.f_files,
            inodes_free: space.f_ffree,
            name_max: NAME_MAX as u64,
        })
    }

    /// Writes the upper layer's files to the disk, and nothing else of its filesystem.
    pub fn sync_all(&self) -> Result<()> {
        self.upper.as_ref().map_or(Ok(()), Upper::sync_all)
    }

    pub(crate) fn upper(&self) -> Result<&Upper> {
        Ok(self.upper.as_ref().ok_or(Errno::ROFS)?)
    }

    /// Every operation that changes the merged tree runs in here, once the gate has admitted the change.
    pub(crate) fn change<T>(&self, operation: impl FnOnce(&Upper) -> Result<T>) -> Result<T> {
        if self.policy.read_only {
            return Err(Errno::ROFS.into());
        }
        let upper = self.upper()?;
        operation(upper).map_err(|error| upper.explain(error))
    }

    pub(crate) fn report(&self, node: &Node, stale: Stale<'_>) {
        let id = node.id.load(Relaxed);
        if let Some(observer) = self.observer.get().filter(|_| id != 0) {
            observer(NodeId(id), stale);
        }
    }
}
