//! The nodes that the client holds, by the ids that it knows them by.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use parking_lot::RwLock;
use plyfs_layer_index::Result;
use rustix::io::Errno;

use super::links::Links;
use super::node::Node;
use super::numbering::Numbering;
use super::shrinking::Watermark;
use crate::sys;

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
    /// By the inode number that they show.
    pinned: HashMap<u64, Pinned>,
    /// By id, for the nodes whose id may have been another file's.
    generations: HashMap<u64, u32>,
    /// That of all other nodes. It is random, so that a handle from an earlier mount is stale.
    first_generation: u32,
    last_generation: u32,
    /// The lower layers have changed, so their inode numbers too may have been used before.
    lowers_changed: bool,
    has_client: bool,
    /// How many of the nodes are no directories.
    files: usize,
    watermark: Watermark,
}

/// A node that stays while it has a name, because it knows what no layer says: the inode number
/// that programs have seen, or that several lower names are one file.
struct Pinned {
    node: Arc<Node>,
    /// The number that the layers give its lower file.
    own: u64,
}

/// The nodes that are in use, by id, by inode number and by real file.
pub(crate) struct Inodes {
    pub(crate) numbering: Numbering,
    pub(crate) links: Links,
    known: RwLock<Known>,
    hasher: RandomState,
    /// Each directory that the client was given has a clone.
    tally: Arc<()>,
}

impl Inodes {
    pub(crate) fn new(root: &Arc<Node>, numbering: Numbering) -> Self {
        let (links, known, hasher, tally) = Default::default();
        let table = Self { numbering, links, known, hasher, tally };
        let (mut known, random) = (table.known.write(), table.hasher.hash_one(0) as u32);
        (known.first_generation, known.last_generation) = (random, random);
        table.insert(&mut known, root, NodeId::ROOT.0);
        drop(known);
        table
    }

    pub(crate) fn len(&self) -> usize {
        self.known.read().len()
    }

    pub(crate) fn alive(&self) -> usize {
        self.known.read().files + Arc::strong_count(&self.tally) - 1
    }

    /// Those that the client holds, and those that are pinned. One may come twice.
    pub(crate) fn all(&self) -> Vec<Arc<Node>> {
        let known = self.known.read();
        known.nodes.iter().chain(known.pinned.values().map(|it| &it.node)).cloned().collect()
    }

    pub(crate) fn forget_all(&self) {
        let known = self.known.read();
        let nodes = known.nodes.iter().map(|node| node.id.load(Relaxed));
        let ids: Vec<_> = nodes.chain(known.reserved.keys().copied()).collect();
        drop(known);
        ids.into_iter().for_each(|id| self.forget(NodeId(id), u64::MAX));
    }

    pub(crate) fn get(&self, id: NodeId) -> Result<Arc<Node>> {
        Ok(self.find(&self.known.read(), id.0).cloned().ok_or(Errno::STALE)?)
    }

    /// Counts one more reference of the client's to `node`. Returns its id and generation, and
    /// changes `ino` if another file shows that number.
    pub(crate) fn remember(&self, node: &Arc<Node>, ino: &mut u64) -> (NodeId, u32) {
        let mut known = self.known.write();
        if node.id.load(Relaxed) == 0 {
            let mut state = node.state();
            let may_be_reused =
                state.is_lower_link() || state.upper_file().is_some_and(|it| !it.copied);
            *ino = state.ino;
            drop(state);
            if self.shows_elsewhere(&known, node, *ino) {
                let own = std::mem::replace(ino, self.numbering.spare());
                node.state().ino = *ino;
                if !node.is_removed() {
                    known.pinned.insert(*ino, Pinned { node: node.clone(), own });
                }
            }
            let is_taken = |id| self.find(&known, id).is_some() || known.reserved.contains_key(&id);
            let mut id = *ino;
            while id == 0 || is_taken(id) {
                id = self.numbering.spare();
            }
            self.insert(&mut known, node, id);
            known.has_client = true;
            if may_be_reused || known.lowers_changed {
                let generation = known.last_generation.wrapping_add(1);
                known.last_generation = generation;
                known.generations.insert(id, generation);
            }
        } else if *ino != node.id.load(Relaxed) || !known.pinned.is_empty() {
            // A racing lookup may have changed it.
            *ino = node.state().ino;
        }
        add_reference(node);
        let id = node.id.load(Relaxed);
        (NodeId(id), known.generations.get(&id).copied().unwrap_or(known.first_generation))
    }

    /// Whether a file other than `node` shows `ino`. A freed inode's number can live on in a pinned
    /// node, and layers that were edited by hand can show one lower entry in two places.
    fn shows_elsewhere(&self, known: &Known, node: &Arc<Node>, ino: u64) -> bool {
        if let Some(pinned) = known.pinned.get(&ino) {
            return !Arc::ptr_eq(&pinned.node, node);
        }
        self.find(known, ino).is_some_and(|other| {
            let is_lower_link = node.state().is_lower_link();
            let other = other.state();
            other.ino == ino && (other.has_upper() || !is_lower_link)
        })
    }

    /// Keeps `node`, which shows `ino`, until [`unpin`](Self::unpin).
    pub(crate) fn pin(&self, node: &Arc<Node>, ino: u64, own: u64) {
        let _dropped_after_unlocking =
            self.known.write().pinned.insert(ino, Pinned { node: node.clone(), own });
    }

    /// Returns what [`own_number`](Self::own_number) gave.
    pub(crate) fn unpin(&self, node: &Arc<Node>, ino: u64) -> u64 {
        let Some(own) = self.own_number(node, ino) else { return ino };
        let mut known = self.known.write();
        known.pinned.remove(&ino);
        if known.pinned.len() < known.pinned.capacity() / 8 {
            known.pinned.shrink_to_fit();
        }
        own
    }

    /// Lets go of what was kept for the number of `node`, if that has just lost its last name.
    pub(crate) fn retire_number(&self, node: &Arc<Node>) {
        let state = node.state();
        let (ino, is_named, hard_linked) =
            (state.ino, !state.places.is_empty(), state.is_lower_link());
        drop(state);
        if !is_named {
            let own = self.unpin(node, ino);
            self.numbering.release(own, |file| !hard_linked && !self.links.has(file));
        }
    }

    pub(crate) fn is_pinned(&self, ino: u64) -> bool {
        self.known.read().pinned.contains_key(&ino)
    }

    /// The number that the layers give `node`, if it is pinned to `ino`.
    pub(crate) fn own_number(&self, node: &Arc<Node>, ino: u64) -> Option<u64> {
        let known = self.known.read();
        known.pinned.get(&ino).filter(|it| Arc::ptr_eq(&it.node, node)).map(|it| it.own)
    }

    /// Whether any node was ever handed out.
    pub(crate) fn has_client(&self) -> bool {
        self.known.read().has_client
    }

    pub(crate) fn expect_reuse(&self) {
        self.known.write().lowers_changed = true;
    }

    pub(crate) fn reserve(&self, id: NodeId) {
        let mut known = self.known.write();
        match self.find(&known, id.0) {
            Some(node) => add_reference(node),
            None => *known.reserved.entry(id.0).or_default() += 1,
        }
    }

    /// Gives memory back to the system once much has been freed.
    pub(crate) fn forget(&self, id: NodeId, count: u64) {
        let mut known = self.known.write();
        let before = known.len();
        let node = match known.nodes.find_entry(self.hasher.hash_one(id.0), has_id(id.0)) {
            Ok(entry) if id == NodeId::ROOT || drop_references(entry.get(), count) > 0 => return,
            Ok(entry) => Some(entry.remove().0),
            Err(_) => None,
        };
        if let Some(node) = &node {
            node.id.store(0, Relaxed);
            known.generations.remove(&id.0);
            known.files -= usize::from(!node.is_dir());
        } else if let Entry::Occupied(mut references) = known.reserved.entry(id.0) {
            match references.get().saturating_sub(count) {
                0 => references.remove(),
                left => references.insert(left),
            };
        }
        let after = known.len();
        let shrinks = known.watermark.falls(before, after);
        if shrinks {
            known.nodes.shrink_to_fit(|node| self.hash(node));
            known.reserved.shrink_to_fit();
            known.generations.shrink_to_fit();
        }
        // Closing a deleted file frees its blocks, which can take long.
        drop(known);
        drop(node);
        if shrinks {
            self.links.shrink();
            sys::give_memory_back();
        }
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
