//! The nodes that the client holds, by the ids that it knows them by.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::RwLock;
use plyfs_layer_index::Result;
use rustix::io::Errno;

use crate::node::Node;
use crate::numbering::Numbering;

/// Names a file for as long as the client holds it.
///
/// It equals the file's inode number wherever that is free. It is not for the root, and for a
/// second name of a hard-linked lower file, which must be told from the first when it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub u64);

impl NodeId {
    /// The root directory, which is always held.
    pub const ROOT: Self = Self(1);
}

struct Known {
    /// `None` for an id that is only reserved.
    node: Option<Arc<Node>>,
    references: u64,
}

pub(crate) struct NodeTable {
    known: RwLock<HashMap<u64, Known>>,
    /// This one stands for the root.
    tally: Arc<()>,
}

impl NodeTable {
    pub(crate) fn new(root: Arc<Node>) -> Self {
        root.id.store(NodeId::ROOT.0, Relaxed);
        let known = Known { node: Some(root), references: 1 };
        let known = RwLock::new([(NodeId::ROOT.0, known)].into_iter().collect());
        Self { known, tally: Arc::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.known.read().len()
    }

    pub(crate) fn alive(&self) -> usize {
        Arc::strong_count(&self.tally)
    }

    pub(crate) fn all(&self) -> Vec<Arc<Node>> {
        self.known.read().values().filter_map(|known| known.node.clone()).collect()
    }

    pub(crate) fn get(&self, id: NodeId) -> Result<Arc<Node>> {
        let node = self.known.read().get(&id.0).and_then(|known| known.node.clone());
        Ok(node.ok_or(Errno::STALE)?)
    }

    /// Counts one more reference of the client's to `node`.
    pub(crate) fn remember(&self, node: &Arc<Node>, ino: u64, numbering: &Numbering) -> NodeId {
        let mut table = self.known.write();
        let id = match node.id.load(Relaxed) {
            0 if ino == 0 || table.contains_key(&ino) => numbering.spare(),
            0 => ino,
            id => id,
        };
        node.id.store(id, Relaxed);
        node.tally.get_or_init(|| self.tally.clone());
        let known =
            table.entry(id).or_insert_with(|| Known { node: Some(node.clone()), references: 0 });
        known.references += 1;
        NodeId(id)
    }

    pub(crate) fn reserve(&self, id: NodeId) {
        let mut table = self.known.write();
        table.entry(id.0).or_insert(Known { node: None, references: 0 }).references += 1;
    }

    pub(crate) fn forget_all(&self) {
        let held: Vec<_> = self.known.read().keys().copied().collect();
        held.into_iter().for_each(|id| self.forget(NodeId(id), u64::MAX));
    }

    pub(crate) fn forget(&self, id: NodeId, count: u64) {
        let mut table = self.known.write();
        let Entry::Occupied(mut known) = table.entry(id.0) else { return };
        known.get_mut().references = known.get().references.saturating_sub(count);
        if known.get().references > 0 || id == NodeId::ROOT {
            return;
        }
        let node = known.remove().node.inspect(|node| node.id.store(0, Relaxed));
        if table.len() < table.capacity() / 8 {
            table.shrink_to_fit();
        }
        // Closing a deleted file frees its blocks, which can take long.
        drop(table);
        drop(node);
    }
}
