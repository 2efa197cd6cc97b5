//! Files with several names.
//!
//! The names of an upper file share one node. So do those of a lower file under `index=on`, where
//! a copy-up links the copy under every name, so that the upper layer needs no index to be read.

use std::sync::Arc;

use foldhash::HashMap;
use plyfs_host::Handle;
use plyfs_layer_index::{Metadata, Result};
use rustix::io::Errno;

use super::Writer;
use super::file::StagedCopy;
use crate::inode::{Node, Place};
use crate::sys::unless_killed;

impl Writer<'_> {
    /// Whether `node` is a lower file whose names must be copied up together.
    pub(crate) fn shares_names(&self, node: &Node) -> bool {
        // Without an index, only a file that was applied while in use has one node for several names.
        let state = node.state();
        let keeps_links = || state.lower().is_some_and(|lower| self.tree.keeps_links_of(lower));
        state.is_lower_link() && (state.places.len() > 1 || keeps_links())
    }

    /// Makes every name of the lower file `node` known. No layer says where they are, so this
    /// searches the merged tree, once for all files.
    pub(super) fn find_all_names(&self, node: &Arc<Node>) -> Result<()> {
        let Some(lower) = self.tree.lower_only(node).filter(|it| self.tree.keeps_links_of(it))
        else {
            return Ok(());
        };
        let links = self.tree.index.metadata(&lower)?.nlink;
        if node.state().places.len() >= links as usize {
            return Ok(());
        }
        self.tree.inodes.links.search_once(|| {
            let mut files = self.hard_linked_lower_files()?;
            files.retain(|file| file.state().places.len() > 1);
            Ok(files)
        })
    }

    pub(super) fn hard_linked_lower_files(&self) -> Result<Vec<Arc<Node>>> {
        // Refused entries and unreadable directories show no names that could be linked.
        let hidden =
            |error: &plyfs_layer_index::Error| error.is(Errno::PERM) || error.is(Errno::ACCESS);
        let _no_directory_moves = self.tree.lock_renames();
        let (mut files, mut pending) = (HashMap::default(), vec![self.tree.root().clone()]);
        while let Some(dir) = pending.pop() {
            unless_killed()?;
            let names = match self.tree.reading(&dir, |dir| self.tree.all_names(dir)) {
                Err(error) if hidden(&error) || error.is(Errno::NOENT) => continue,
                other => other?,
            };
            for name in names {
                match self.tree.child(&dir, &name) {
                    Ok(Some(child)) if child.is_dir() => {
                        let lower = child.visible_lower();
                        let may_hold_some = lower.is_none_or(|it| self.tree.keeps_links_of(&it));
                        pending.extend(may_hold_some.then_some(child));
                    }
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
    pub(super) fn publish_under_all_names(
        &self,
        node: &Arc<Node>,
        (mut staged, file, copy): StagedCopy,
    ) -> Result<()> {
        let places = node.state().places.clone();
        let real = file.metadata()?;
        staged.begin_linking()?;
        self.upper.sync(self.upper.work().dir())?;
        let outcome = places
            .iter()
            .try_for_each(|place| self.link_unnoticed(&file, place))
            .and_then(|()| self.sync_parents(&places))
            // Durable before any write to the copy, or the next mount would undo that write too.
            .and_then(|()| staged.delete())
            .and_then(|()| self.upper.sync(self.upper.work().dir()));
        if let Err(error) = outcome {
            let undone = places.iter().try_for_each(|place| self.unlink_copy(&real, place));
            if undone.is_err() {
                staged.left();
            }
            return undone.and(Err(error));
        }
        self.tree.inodes.links.share(&real, node.clone());
        self.take_over(node, file, copy, None);
        Ok(())
    }

    /// Takes back the link to `copy` at `place`, if it was made.
    fn unlink_copy(&self, copy: &Metadata, place: &Place) -> Result<()> {
        let locked = self.tree.lock([&place.parent])?;
        let dir = locked.dir(&place.parent)?.writable()?;
        match self.upper.metadata_of(dir, &place.name)? {
            Some(found) if found.ino == copy.ino => {
                self.upper.keeping_times(dir, || self.upper.remove((dir, &place.name), found.kind))
            }
            _ => Ok(()),
        }
    }

    /// Links `file` under a name that programs already see.
    pub(super) fn link_unnoticed(
        &self,
        file: &Handle,
        Place { parent, name }: &Place,
    ) -> Result<()> {
        let locked = self.tree.lock([parent])?;
        let dir = locked.dir(parent)?;
        self.expect_copies(dir)?;
        self.upper.keeping_times(dir.writable()?, || self.upper.link(file, (dir.writable()?, name)))
    }

    pub(super) fn sync_parents(&self, places: &[Place]) -> Result<()> {
        let mut parents: Vec<_> = places.iter().flat_map(|place| place.parent.lineage()).collect();
        parents.sort_unstable_by_key(Arc::as_ptr);
        parents.dedup_by_key(|parent| Arc::as_ptr(parent));
        parents.iter().try_for_each(|parent| self.tree.reading(parent, |dir| dir.sync(self.upper)))
    }
}
