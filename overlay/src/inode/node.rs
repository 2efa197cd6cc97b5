//! A file or directory of the merged tree that is in use, and the layers that hold it.
//!
//! There is at most one node for each file. A node keeps its parents alive; a parent only remembers
//! its children. The mutexes here are leaves: nothing else is locked while one is held.

use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard, RwLock};
use plyfs_host::PORTABLE;
use plyfs_layer_index::markers::Markers;
use plyfs_layer_index::{Entry, FileKind, Result, Version};
use rustix::io::Errno;

use super::places::{Name, Place};
use super::positions::Positions;
use super::state::{Anchor, Backing, Layer, Stat, State, UpperFile};
use super::table::NodeId;

pub(crate) struct Node {
    pub(crate) kind: FileKind,
    /// What the client calls this node, or 0. Written under the node table's lock.
    pub(crate) id: AtomicU64,
    /// How many references the client has to it. Also written under that lock.
    pub(crate) references: AtomicU32,
    /// Held for the whole of a copy-up, which so blocks this file alone.
    pub(crate) copying: Mutex<()>,
    /// The client has appended where a live lower file no longer ended.
    pub(crate) size_was_stale: AtomicBool,
    /// The client may have some of the file's data in its cache, or be about to write to it.
    pub(crate) data_is_out: AtomicBool,
    state: Mutex<State>,
    directory: Option<Box<Directory>>,
}

// With its counts and malloc's header, that is 128 bytes. One more word would cost 16.
const _: () = assert!(size_of::<Node>() <= 104);

#[derive(Default)]
pub(crate) struct Directory {
    /// Shared to look at the entries or the times, exclusive to change them. See `locking`.
    pub(crate) entries: RwLock<()>,
    children: Mutex<HashMap<Name, Weak<Node>>>,
    /// Counts a directory that the client was given, also while only its descendants keep it.
    pub(crate) tally: OnceLock<Arc<()>>,
    pub(crate) positions: Mutex<Positions>,
    pub(crate) watch: Mutex<Watch>,
    pub(crate) was_listed: AtomicBool,
    pub(crate) impure: AtomicBool,
    /// A copy-up into it may not have reached the disk.
    pub(crate) unsynced: AtomicBool,
}

impl Directory {
    /// Takes over what the markers of its upper part say.
    pub(crate) fn mark(&self, markers: &Markers) {
        self.impure.store(markers.impure, Relaxed);
        self.unsynced.store(markers.impure, Relaxed);
    }
}

impl Node {
    pub(crate) fn new(kind: FileKind, ino: u64, backing: Backing) -> Arc<Self> {
        Arc::new(Self {
            kind,
            id: AtomicU64::new(0),
            references: AtomicU32::new(0),
            copying: Mutex::new(()),
            size_was_stale: AtomicBool::new(false),
            data_is_out: AtomicBool::new(false),
            state: Mutex::new(State::new(ino, backing)),
            directory: (kind == FileKind::Directory).then(Box::default),
        })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Whether no lower layer contributes to it.
    pub(crate) fn is_all_upper(&self) -> bool {
        matches!(self.state().backing(), Backing::Upper { .. })
    }

    /// Of a lower file nothing is known.
    pub(crate) fn upper_file(&self) -> UpperFile {
        self.state().upper_file().copied().unwrap_or_default()
    }

    pub(crate) fn edit_upper_file(&self, edit: impl FnOnce(&mut UpperFile)) {
        self.state().upper_file().map(edit);
    }

    pub(crate) fn has_stored_stat(&self) -> bool {
        self.upper_file().stat == Stat::Stored
    }

    pub(crate) fn visible_lower(&self) -> Option<Entry> {
        self.state().visible_lower()
    }

    pub(crate) fn has_upper(&self) -> bool {
        self.state().has_upper()
    }

    /// Whether it has lost its last name. For a directory that is final.
    pub(crate) fn is_removed(&self) -> bool {
        self.id.load(Relaxed) != NodeId::ROOT.0 && self.state().places.is_empty()
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.directory.is_some()
    }

    pub(crate) fn directory(&self) -> Result<&Directory> {
        Ok(self.directory.as_deref().ok_or(Errno::NOTDIR)?)
    }

    pub(crate) fn place(&self) -> Option<Place> {
        self.state().places.first().cloned()
    }

    pub(crate) fn parent(&self) -> Option<Arc<Node>> {
        self.place().map(|place| place.parent)
    }

    pub(crate) fn is_at(&self, parent: &Arc<Node>, name: &OsStr) -> bool {
        self.state().places.iter().any(|place| place.is(parent, name))
    }

    /// This node and its ancestors, nearest first.
    pub(crate) fn lineage(self: &Arc<Self>) -> impl Iterator<Item = Arc<Node>> + use<> {
        std::iter::successors(Some(self.clone()), |node| node.parent())
    }

    /// The path in the merged tree, for messages.
    pub(crate) fn path(self: &Arc<Self>) -> std::path::PathBuf {
        let names: Vec<_> = self.lineage().filter_map(|node| Some(node.place()?.name)).collect();
        names.iter().rev().map(|name| &**name).collect()
    }

    pub(crate) fn known_child(&self, name: &OsStr) -> Option<Arc<Node>> {
        self.directory.as_ref()?.children.lock().get(name)?.upgrade()
    }

    /// Gives `child` a name in this directory, unless a racing lookup was first: then that one's
    /// node is returned.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        name: &OsStr,
        child: &Arc<Node>,
    ) -> Result<Option<Arc<Node>>> {
        let mut children = self.directory()?.children.lock();
        if let Some(first) = children.get(name).and_then(Weak::upgrade) {
            return Ok(Some(first));
        }
        let (parent, name) = (self.clone(), Name::from(name));
        children.insert(name.clone(), Arc::downgrade(child));
        // Still under the lock, so that whoever finds the child also finds its place.
        let mut state = child.state();
        state.places.push(Place { parent, name });
        let needless = state.set_anchor(None);
        drop((state, children));
        drop(needless);
        Ok(None)
    }

    /// Takes the name from `child`, which keeps `anchor` if it was its last.
    pub(crate) fn disown(self: &Arc<Self>, name: &OsStr, child: &Node, anchor: Option<Anchor>) {
        self.forget_child(name, child);
        let mut state = child.state();
        state.places.remove(self, name);
        if state.places.is_empty() {
            state.set_anchor(anchor);
        } else if PORTABLE {
            // A portable handle may know the file by that name.
            state.close(Layer::Upper);
        }
    }

    /// Moves `child` in one step, so that it never looks removed. The new name must be free.
    pub(crate) fn move_to(
        self: &Arc<Self>,
        from: (&Arc<Node>, &OsStr),
        to: (&Arc<Node>, &OsStr),
    ) -> Result<()> {
        let (parent, name) = (to.0.clone(), Name::from(to.1));
        from.0.forget_child(from.1, &**self);
        parent.directory()?.children.lock().insert(name.clone(), Arc::downgrade(self));
        let mut state = self.state();
        if let Some(place) = state.places.find(from.0, from.1) {
            *place = Place { parent, name };
        }
        Ok(())
    }

    pub(crate) fn known_count(&self) -> usize {
        self.directory.as_ref().map_or(0, |directory| directory.children.lock().len())
    }

    pub(crate) fn known_children(&self) -> Vec<(Name, Arc<Node>)> {
        let children = self.directory.iter().map(|directory| directory.children.lock().clone());
        children.flatten().filter_map(|(name, child)| Some((name, child.upgrade()?))).collect()
    }

    /// Undoes [`forget_child`](Self::forget_child).
    pub(crate) fn remember_child(&self, name: &OsStr, child: &Arc<Node>) {
        if let Some(directory) = &self.directory {
            directory.children.lock().insert(name.into(), Arc::downgrade(child));
        }
    }

    /// Becomes the file that `other` is, and keeps its own names.
    pub(crate) fn take_layers_of(&self, other: &Node) {
        let (mut ours, mut theirs) = (self.state(), other.state());
        std::mem::swap(&mut *ours, &mut *theirs);
        std::mem::swap(&mut ours.places, &mut theirs.places);
    }

    pub(crate) fn forget_child(&self, name: &OsStr, child: *const Node) {
        let Some(directory) = &self.directory else { return };
        let mut children = directory.children.lock();
        if children.get(name).is_some_and(|known| std::ptr::eq(known.as_ptr(), child)) {
            children.remove(name);
        }
        if children.len() < children.capacity() / 8 {
            children.shrink_to_fit();
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        while let Some(Place { parent, name }) = self.state.get_mut().places.pop() {
            parent.forget_child(&name, self);
            // In a loop, because a tree can be deeper than the stack.
            let mut next = Some(parent);
            while let Some(dir) = next.take() {
                next = dir.parent().filter(|_| Arc::strong_count(&dir) == 1);
            }
        }
    }
}

/// How changes to the live lower folders of a directory are noticed.
#[derive(Default)]
pub(crate) enum Watch {
    #[default]
    NotYet,
    Watched,
    /// With the versions of its folders when it was last listed.
    Unwatched(Vec<Version>),
}
