//! Finding the one node of a file that has several names.

use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use plyfs_layer_index::{Metadata, Result};

use super::node::Node;
use super::numbering::RealFile;

#[derive(Default)]
pub(crate) struct Links {
    by_real_file: Mutex<HashMap<RealFile, Weak<Node>>>,
    /// Once the tree was searched: the lower files with several names in it, kept with those names.
    searched: Mutex<Option<Vec<Arc<Node>>>>,
}

impl Links {
    pub(crate) fn get(&self, real: &Metadata) -> Option<Arc<Node>> {
        self.by_real_file.lock().get(&(real.filesystem, real.ino))?.upgrade()
    }

    pub(super) fn has(&self, file: RealFile) -> bool {
        self.by_real_file.lock().get(&file).is_some_and(|node| node.strong_count() > 0)
    }

    /// Keeps the nodes that `search` finds, and so their names. It runs once, until the lowers change.
    pub(crate) fn search_once(
        &self,
        search: impl FnOnce() -> Result<Vec<Arc<Node>>>,
    ) -> Result<()> {
        let mut searched = self.searched.lock();
        if searched.is_none() {
            *searched = Some(search()?);
        }
        Ok(())
    }

    /// Before all named files are found again. Returns the others.
    ///
    /// A removed file stays known by its copy alone: the lower file may be gone, and its number free.
    pub(crate) fn keep_only_removed(
        &self,
        is_copy: impl Fn(&Arc<Node>, RealFile) -> bool,
    ) -> Vec<(RealFile, Weak<Node>)> {
        self.searched.lock().take();
        let known = std::mem::take(&mut *self.by_real_file.lock());
        let (removed, named): (Vec<_>, _) = known.into_iter().partition(|(file, node)| {
            node.upgrade()
                .is_some_and(|node| node.is_removed() && node.has_upper() && is_copy(&node, *file))
        });
        self.by_real_file.lock().extend(removed);
        named
    }

    /// Before the upper is sealed, or other layers come. A node that was copied up is still known
    /// by its lower file too, which may show again.
    pub(crate) fn forget_copies(&self) {
        self.searched.lock().take();
        let known = std::mem::take(&mut *self.by_real_file.lock());
        let is_lower = |node: &Weak<Node>| node.upgrade().is_some_and(|node| !node.has_upper());
        let kept: Vec<_> = known.into_iter().filter(|(_, node)| is_lower(node)).collect();
        self.by_real_file.lock().extend(kept);
    }

    /// Takes back those of `named` that were not found again.
    pub(crate) fn restore(&self, named: Vec<(RealFile, Weak<Node>)>) {
        let mut known = self.by_real_file.lock();
        let found: HashSet<_> = known.values().map(Weak::as_ptr).collect();
        for (file, node) in named.into_iter().filter(|(_, node)| !found.contains(&node.as_ptr())) {
            known.entry(file).or_insert(node);
        }
    }

    /// Lets go of the nodes that are gone, whose memory a weak reference keeps.
    pub(super) fn shrink(&self) {
        let mut known = self.by_real_file.lock();
        known.retain(|_, node| node.strong_count() > 0);
        known.shrink_to_fit();
    }

    /// Makes `node` the one for the file `real`, unless that has one: then it is returned instead.
    pub(crate) fn share(&self, real: &Metadata, node: Arc<Node>) -> Arc<Node> {
        let mut known = self.by_real_file.lock();
        if known.len() == known.capacity() {
            known.retain(|_, node| node.strong_count() > 0);
            let room = known.len();
            known.reserve(room);
        }
        let slot = known.entry((real.filesystem, real.ino)).or_default();
        slot.upgrade().unwrap_or_else(|| {
            *slot = Arc::downgrade(&node);
            node
        })
    }
}
