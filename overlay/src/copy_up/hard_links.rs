//! Files with several names.
//!
//! The names of an upper file share one node. So do those of a lower file under `index=on`, where
//! a copy-up links the copy under every name, so that the upper layer needs no index to be read.

use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use plyfs_layer_index::host::Handle;
use plyfs_layer_index::{Metadata, Result};
use rustix::io::Errno;

use super::file::StagedCopy;
use crate::inode::{Node, Place, RealFile};
use crate::overlay::Overlay;
use crate::sys::unless_killed;
use crate::upper::Upper;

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

    pub(crate) fn has(&self, file: RealFile) -> bool {
        self.by_real_file.lock().get(&file).is_some_and(|node| node.strong_count() > 0)
    }

    /// Before all named files are found again. Returns the others.
    pub(crate) fn keep_only_removed(&self) -> Vec<(RealFile, Weak<Node>)> {
        self.searched.lock().take();
        let known = std::mem::take(&mut *self.by_real_file.lock());
        let (removed, named): (Vec<_>, _) = known.into_iter().partition(|(_, node)| {
            node.upgrade().is_some_and(|node| node.is_removed() && node.has_upper())
        });
        self.by_real_file.lock().extend(removed);
        named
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
    pub(crate) fn shrink(&self) {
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

impl Overlay {
    /// Whether `node` is a lower file whose names must be copied up together.
    pub(crate) fn shares_names(&self, node: &Node) -> bool {
        // Without an index, only a file that was applied while in use has one node for several names.
        let state = node.state();
        state.hard_linked && (self.policy.index || state.places.len() > 1)
    }

    /// Makes every name of the lower file `node` known. No layer says where they are, so this
    /// searches the merged tree, once for all files.
    pub(crate) fn find_all_names(&self, node: &Arc<Node>) -> Result<()> {
        let Some(lower) = self.lower_only(node).filter(|_| self.policy.index) else {
            return Ok(());
        };
        let links = self.index.metadata(&lower)?.nlink;
        if node.state().places.len() >= links as usize {
            return Ok(());
        }
        let mut searched = self.links.searched.lock();
        if searched.is_none() {
            let mut files = self.hard_linked_lower_files()?;
            files.retain(|file| file.state().places.len() > 1);
            *searched = Some(files);
        }
        Ok(())
    }

    pub(crate) fn hard_linked_lower_files(&self) -> Result<Vec<Arc<Node>>> {
        // Refused entries and unreadable directories show no names that could be linked.
        let hidden =
            |error: &plyfs_layer_index::Error| error.is(Errno::PERM) || error.is(Errno::ACCESS);
        let _no_directory_moves = self.renaming.lock();
        let (mut files, mut pending) = (HashMap::default(), vec![self.root.clone()]);
        while let Some(dir) = pending.pop() {
            unless_killed()?;
            let names = match self.reading(&dir, |dir| self.all_names(dir)) {
                Err(error) if hidden(&error) || error.is(Errno::NOENT) => continue,
                other => other?,
            };
            for name in names {
                match self.child(&dir, &name) {
                    Ok(Some(child)) if child.is_dir() => pending.push(child),
                    Ok(Some(child)) if self.shares_names(&child) => {
                        drop(files.insert(Arc::as_ptr(&child), child))
                    }
                    Err(error) if !hidden(&error) => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(files.into_values().collect())
    }

    /// Shows the copy under all names or, after an error or a crash, under none.
    pub(crate) fn publish_under_all_names(
        &self,
        upper: &Upper,
        node: &Arc<Node>,
        (mut staged, file, copy): StagedCopy,
    ) -> Result<()> {
        let places = node.state().places.clone();
        let real = file.metadata()?;
        staged.begin_linking()?;
        upper.sync(upper.work().dir())?;
        let outcome = places
            .iter()
            .try_for_each(|place| self.link_unnoticed(upper, &file, place))
            .and_then(|()| self.sync_parents(upper, &places))
            // Durable before any write to the copy, or the next mount would undo that write too.
            .and_then(|()| staged.delete())
            .and_then(|()| upper.sync(upper.work().dir()));
        if let Err(error) = outcome {
            let undone = places.iter().try_for_each(|place| self.unlink_copy(upper, &real, place));
            if undone.is_err() {
                staged.left();
            }
            return undone.and(Err(error));
        }
        self.links.share(&real, node.clone());
        self.take_over(node, file, copy, None);
        Ok(())
    }

    /// Takes back the link to `copy` at `place`, if it was made.
    fn unlink_copy(&self, upper: &Upper, copy: &Metadata, place: &Place) -> Result<()> {
        let locked = self.lock([&place.parent])?;
        let dir = locked.dir(&place.parent)?.writable()?;
        match upper.metadata_of(dir, &place.name)? {
            Some(found) if found.ino == copy.ino => {
                upper.keeping_times(dir, || upper.remove((dir, &place.name), found.kind))
            }
            _ => Ok(()),
        }
    }

    /// Links `file` under a name that programs already see.
    pub(crate) fn link_unnoticed(
        &self,
        upper: &Upper,
        file: &Handle,
        Place { parent, name }: &Place,
    ) -> Result<()> {
        let locked = self.lock([parent])?;
        let dir = locked.dir(parent)?;
        self.expect_copies(upper, dir)?;
        upper.keeping_times(dir.writable()?, || upper.link(file, (dir.writable()?, name)))
    }

    pub(crate) fn sync_parents(&self, upper: &Upper, places: &[Place]) -> Result<()> {
        let mut parents: Vec<_> = places.iter().flat_map(|place| place.parent.lineage()).collect();
        parents.sort_unstable_by_key(Arc::as_ptr);
        parents.dedup_by_key(|parent| Arc::as_ptr(parent));
        parents.iter().try_for_each(|parent| self.reading(parent, |dir| dir.sync(upper)))
    }
}
