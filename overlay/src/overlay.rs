//! The facade. `ops`, `changes` and `apply` give it a method for each operation.

use std::hash::RandomState;
use std::sync::Arc;

use parking_lot::{Mutex, RwLockReadGuard};
use plyfs_layer_index::Result;
use rustix::io::Errno;

use crate::copy_up::{Copied, Writer};
use crate::inode::{Node, NodeId};
use crate::options::Config;
use crate::records::Recorder;
use crate::tree::{Stale, Tree};
use crate::upper::OpenError;

/// Lower layers under an optional writable one, as a tree of nodes.
///
/// Any number of threads may use it at once. It checks no permissions: the client does, from the
/// attributes and ACLs that it is given.
pub struct Overlay {
    pub(crate) tree: Tree,
    pub(crate) recorder: Recorder,
    /// Gives names their positions in a listing.
    pub(crate) name_hasher: RandomState,
    /// Held by an apply and by a pause, which take the folder locks and the freezer in other orders.
    pub(crate) turn: Mutex<()>,
    copied: Copied,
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

impl Overlay {
    /// Opens the layers of a [checked](Config::checked) configuration. It walks no layer and starts
    /// no thread. The upper and work folders must exist, and stay locked until this is dropped.
    pub fn open(config: &Config) -> std::result::Result<Self, OpenError> {
        let (tree, recorder) = (Tree::open(config)?, Recorder::new(config)?);
        let copied = Copied::default();
        if let (Ok(writer), Some(path)) = (Writer::new(&tree, &recorder, &copied), &config.upper) {
            let unusable = |error| OpenError::Unusable { path: path.clone(), error };
            writer.absorb_kernel_index().map_err(unusable)?;
            if config.volatile {
                writer.upper.mark_volatile().map_err(unusable)?;
            }
        }
        Ok(Self { tree, recorder, name_hasher: RandomState::new(), turn: Mutex::default(), copied })
    }

    /// Has `observer` told whenever something goes [`Stale`]. Only the first observer counts.
    pub fn observe(&self, observer: impl Fn(NodeId, Stale<'_>) + Send + Sync + 'static) {
        self.tree.observe(Box::new(observer));
    }

    /// Whether every change is refused.
    pub fn is_read_only(&self) -> bool {
        self.tree.policy.read_only || self.tree.upper().is_err()
    }

    /// Whether a change would now have to wait for a job, such as a commit.
    pub fn holds_changes(&self) -> bool {
        self.tree.freezer.has_frozen_writes()
    }

    /// What this overlay has done and holds.
    pub fn counters(&self) -> Counters {
        let (copy_ups, copied_bytes) = self.copied.files_and_bytes();
        let (nodes, descriptors) =
            (self.tree.inodes.len() as u64, self.tree.open_descriptors() as u64);
        Counters { copy_ups, copied_bytes, nodes, descriptors }
    }

    /// Begins a request about `id` that changes nothing. It lasts as long as the guard.
    pub(crate) fn start_read(&self, id: NodeId) -> Result<(RwLockReadGuard<'_, ()>, Arc<Node>)> {
        Ok((self.tree.freezer.start_read(), self.tree.inodes.get(id)?))
    }

    /// Begins one that may [`change`](Self::change) something.
    pub(crate) fn start_write(&self, id: NodeId) -> Result<(RwLockReadGuard<'_, ()>, Arc<Node>)> {
        Ok((self.tree.freezer.start_write(), self.tree.inodes.get(id)?))
    }

    /// Every change to the merged tree runs in here.
    pub(crate) fn change<T>(&self, operation: impl FnOnce(Writer<'_>) -> Result<T>) -> Result<T> {
        let writer = self.writer()?;
        operation(writer).map_err(|error| writer.upper.explain(error))
    }

    pub(crate) fn writer(&self) -> Result<Writer<'_>> {
        if self.tree.policy.read_only {
            return Err(Errno::ROFS.into());
        }
        Writer::new(&self.tree, &self.recorder, &self.copied)
    }
}
