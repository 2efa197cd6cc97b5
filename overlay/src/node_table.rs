//! The nodes that the client holds, by the ids that it knows them by.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use parking_lot::RwLock;
use plyfs_layer_index::Result;
use rustix::io::Errno;

use crate::node::Node;
use crate::numbering::Numbering;
use crate::tide::Tide;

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

#[derive(Default)]
struct Known {
    /// A node carries its own id and count, so an entry is one word.
    nodes: HashTable<Arc<Node>>,
    /// The references to ids that name no node.
    reserved: HashMap<u64, u64>,
    /// How many of the nodes are no directories.
    files: usize,
    tide: Tide,
}

#[derive(Default)]
pub(crate) struct NodeTable {
    known: RwLock<Known>,
    hasher: RandomState,
    /// Each directory that the client was given has a clone.
    tally: Arc<()>,
}

impl NodeTable {
    pub(crate) fn new(root: &Arc<Node>) -> Self {
        let table = Self::default();
        table.insert(&mut table.known.write(), root, NodeId::ROOT.0);
        table
    }

    pub(crate) fn len(&self) -> usize {
        self.known.read().len()
    }

    pub(crate) fn alive(&self) -> usize {
        self.known.read().files + Arc::strong_count(&self.tally) - 1
    }

    pub(crate) fn all(&self) -> Vec<Arc<Node>> {
        self.known.read().nodes.iter().cloned().collect()
    }

    pub(crate) fn ids(&self) -> Vec<NodeId> {
        let known = self.known.read();
        let nodes = known.nodes.iter().map(|node| node.id.load(Relaxed));
        nodes.chain(known.reserved.keys().copied()).map(NodeId).collect()
    }

    pub(crate) fn get(&self, id: NodeId) -> Result<Arc<Node>> {
        Ok(self.find(&self.known.read(), id.0).cloned().ok_or(Errno::STALE)?)
    }

    /// Counts one more reference of the client's to `node`.
    pub(crate) fn remember(&self, node: &Arc<Node>, ino: u64, numbering: &Numbering) -> NodeId {
        let mut known = self.known.write();
        if node.id.load(Relaxed) == 0 {
            let is_taken = |id| self.find(&known, id).is_some() || known.reserved.contains_key(&id);
            let mut id = ino;
            while id == 0 || is_taken(id) {
                id = numbering.spare();
            }
            self.insert(&mut known, node, id);
        }
        add_reference(node);
        NodeId(node.id.load(Relaxed))
    }

    pub(crate) fn reserve(&self, id: NodeId) {
        let mut known = self.known.write();
        match self.find(&known, id.0) {
            Some(node) => add_reference(node),
            None => *known.reserved.entry(id.0).or_default() += 1,
        }
    }

    /// Returns whether so much has been freed by now that the system should have it back.
    #[must_use]
    pub(crate) fn forget(&self, id: NodeId, count: u64) -> bool {
        let mut known = self.known.write();
        let before = known.len();
        let node = match known.nodes.find_entry(self.hasher.hash_one(id.0), has_id(id.0)) {
            Ok(entry) if id == NodeId::ROOT || drop_references(entry.get(), count) > 0 => {
                return false;
            }
            Ok(entry) => Some(entry.remove().0),
            Err(_) => None,
        };
        if let Some(node) = &node {
            node.id.store(0, Relaxed);
            known.files -= usize::from(!node.is_dir());
        } else if let Entry::Occupied(mut references) = known.reserved.entry(id.0) {
            match references.get().saturating_sub(count) {
                0 => references.remove(),
                left => references.insert(left),
            };
        }
        let after = known.len();
        let has_ebbed = known.tide.falls(before, after);
        if has_ebbed {
            known.nodes.shrink_to_fit(|node| self.hash(node));
            known.reserved.shrink_to_fit();
        }
        // Closing a deleted file frees its blocks, which can take long.
        drop(known);
        drop(node);
        has_ebbed
    }

    fn find<'a>(&self, known: &'a Known, id: u64) -> Option<&'a Arc<Node>> {
        known.nodes.find(self.hasher.hash_one(id), has_id(id))
    }

    fn insert(&self, known: &mut Known, node: &Arc<Node>, id: u64) {
        node.id.store(id, Relaxed);
        known.nodes.insert_unique(self.hash(node), node.clone(), |node| self.hash(node));
        match node.directory() {
            Ok(directory) => _ = directory.tally.get_or_init(|| self.tally.clone()),
            Err(_) => known.files += 1,
        }
    }

    fn hash(&self, node: &Node) -> u64 {
        self.hasher.hash_one(node.id.load(Relaxed))
    }
}

impl Known {
    fn len(&self) -> usize {
        self.nodes.len() + self.reserved.len()
    }
}

fn has_id(id: u64) -> impl Fn(&Arc<Node>) -> bool {
    move |node| node.id.load(Relaxed) == id
}

fn add_reference(node: &Node) {
    node.references.store(node.references.load(Relaxed).saturating_add(1), Relaxed);
}

/// Returns how many are left. A count that has overflowed gives way only to one as large.
fn drop_references(node: &Node, count: u64) -> u32 {
    let left = match (node.references.load(Relaxed), u32::try_from(count).unwrap_or(u32::MAX)) {
        (u32::MAX, count) if count < u32::MAX => u32::MAX,
        (held, count) => held.saturating_sub(count),
    };
    node.references.store(left, Relaxed);
    left
}
