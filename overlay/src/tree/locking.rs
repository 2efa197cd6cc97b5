//! Holding directories still.
//!
//! The lock order is: the freezer, the rename lock, a node's `copying`, directories' `entries`,
//! `identifying`, then the leaves. Several directories are locked together, by address, and none is
//! added later. Descriptors are opened first, because opening one locks its ancestors.

use std::sync::Arc;

use parking_lot::{MutexGuard, RwLockWriteGuard};
use plyfs_host::{Access, Handle};
use plyfs_layer_index::{Entry, Result};
use rustix::io::Errno;

use super::Tree;
use crate::inode::Node;
use crate::upper::Upper;

/// A directory that is locked, with what each layer has of it.
pub(crate) struct Dir<'a> {
    pub(crate) node: &'a Arc<Node>,
    pub(crate) upper: Option<Arc<Handle>>,
    pub(crate) lower: Option<Entry>,
}

/// Directories that are locked for a change.
pub(crate) struct Locked<'a> {
    dirs: Vec<Dir<'a>>,
    _guards: Vec<RwLockWriteGuard<'a, ()>>,
}

impl<'a> Dir<'a> {
    /// `None` if the directory was copied up after `upper` was opened.
    fn current(node: &'a Arc<Node>, upper: Option<Arc<Handle>>) -> Option<Self> {
        // Its whiteouts went with it, and what they hid must not show again.
        if node.is_removed() {
            return Some(Self { node, upper: None, lower: None });
        }
        let lower = node.visible_lower();
        (node.has_upper() == upper.is_some()).then_some(Self { node, upper, lower })
    }

    /// The upper part of a directory that was copied up before it was locked.
    pub(crate) fn writable(&self) -> Result<&Handle> {
        let missing = || if self.node.is_removed() { Errno::NOENT } else { Errno::ROFS };
        Ok(self.upper.as_deref().ok_or_else(missing)?)
    }

    /// Waits until its upper entries are on the disk. It has none if it was removed meanwhile, or if
    /// they were applied or sealed.
    pub(crate) fn sync(&self, upper: &Upper) -> Result<()> {
        self.upper.as_ref().map_or(Ok(()), |handle| upper.sync(handle))
    }
}

impl<'a> Locked<'a> {
    pub(crate) fn dir(&self, node: &Arc<Node>) -> Result<&Dir<'a>> {
        let dir = self.dirs.iter().find(|dir| Arc::ptr_eq(dir.node, node));
        Ok(dir.ok_or(Errno::NOTDIR)?)
    }
}

impl Tree {
    /// Held while a directory moves, so that ancestry can be relied on.
    pub(crate) fn lock_renames(&self) -> MutexGuard<'_, ()> {
        self.renaming.lock()
    }

    /// Held to link an upper file, to remove its metacopy marker or to make it opaque. An outdated
    /// link count would give a file two nodes, and an outdated marker would bring back what is below.
    pub(crate) fn exclude_lookups(&self) -> RwLockWriteGuard<'_, ()> {
        self.identifying.write()
    }

    pub(crate) fn reading<T>(
        &self,
        node: &Arc<Node>,
        action: impl FnOnce(&Dir<'_>) -> Result<T>,
    ) -> Result<T> {
        let directory = node.directory()?;
        loop {
            let upper = self.upper_part(node)?;
            let _guard = directory.entries.read();
            if let Some(dir) = Dir::current(node, upper) {
                return action(&dir);
            }
        }
    }

    /// Locks those of `nodes` that are directories.
    pub(crate) fn lock<'a>(
        &self,
        nodes: impl IntoIterator<Item = &'a Arc<Node>>,
    ) -> Result<Locked<'a>> {
        let mut nodes: Vec<_> = nodes.into_iter().filter(|node| node.is_dir()).collect();
        nodes.sort_unstable_by_key(|node| Arc::as_ptr(node));
        nodes.dedup_by_key(|node| Arc::as_ptr(node));
        loop {
            let uppers =
                nodes.iter().map(|node| self.upper_part(node)).collect::<Result<Vec<_>>>()?;
            let guards = nodes.iter().map(|node| Ok(node.directory()?.entries.write()));
            let _guards = guards.collect::<Result<_>>()?;
            let dirs = nodes.iter().zip(uppers).map(|(node, upper)| Dir::current(node, upper));
            if let Some(dirs) = dirs.collect() {
                return Ok(Locked { dirs, _guards });
            }
        }
    }

    fn upper_part(&self, node: &Arc<Node>) -> Result<Option<Arc<Handle>>> {
        self.watch(node);
        match node.has_upper().then(|| self.upper_handle(node, Access::Inspect)).transpose() {
            Err(_) if node.is_removed() => Ok(None),
            opened => opened,
        }
    }
}
