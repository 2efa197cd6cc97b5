//! Descriptors for nodes: opened on demand, cached within a budget, and held for removed files.
//!
//! Clients need not say when they open or close a file, so a file may be in use until they forget it.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_host::{Access, Cached, Contents, Handle};
use plyfs_layer_index::{FileKind, Result};
use rustix::io::Errno;

use super::Tree;
use crate::inode::{Anchor, Layer, Node};
use crate::sys;
use crate::upper::Upper;
use crate::work::Staged;

impl Tree {
    /// The upper file of `node`, with at least `access`. No directory may be locked.
    pub(crate) fn upper_handle(&self, node: &Arc<Node>, access: Access) -> Result<Arc<Handle>> {
        let upper = self.upper()?;
        let open = node.state().upper_handle();
        let handle = match open {
            Some(handle) => handle,
            None => self.open_from_ancestors(upper, node, access)?,
        };
        if handle.access() >= access {
            return Ok(handle);
        }
        // The name may have been given to a pipe or a device behind the overlay's back.
        if !node.is_dir() && handle.metadata()?.kind != FileKind::File {
            return Err(Errno::STALE.into());
        }
        Ok(self.cache_upper(node, upper.reopen(&handle, access)?))
    }

    /// The contents of a regular file, from whichever layer has them.
    pub(crate) fn contents(&self, node: &Arc<Node>) -> Result<Contents> {
        require_file(node)?;
        let state = node.state();
        let (lower, open) = (state.visible_lower(), state.cached(Layer::Lower));
        drop(state);
        let Some(lower) = lower else {
            return self.upper_handle(node, Access::Read).map(Contents::whole);
        };
        if let Some(handle) = open {
            return Ok(Contents::whole(handle));
        }
        let contents = self.index.open_data(&lower).map_err(|error| self.as_missing(error))?;
        if let Some(handle) = contents.as_whole() {
            let cached = Cached::new(self.index.descriptors(), handle.clone());
            node.state().cache(Layer::Lower, cached);
        }
        Ok(contents)
    }

    pub(crate) fn cache_upper(&self, node: &Node, handle: Handle) -> Arc<Handle> {
        let handle = Arc::new(handle);
        node.state().cache(Layer::Upper, Cached::new(self.index.descriptors(), handle.clone()));
        handle
    }

    /// Walks down from the nearest open ancestor, which works at any depth and during renames.
    fn open_from_ancestors(
        &self,
        upper: &Upper,
        node: &Arc<Node>,
        access: Access,
    ) -> Result<Arc<Handle>> {
        let mut waiting = vec![node.clone()];
        let mut above: Option<(Arc<Node>, Arc<Handle>)> = None;
        while let Some(current) = waiting.last().cloned() {
            let state = current.state();
            let (open, place) = (state.upper_handle(), state.places.first().cloned());
            // Under the node's lock, because a link may take the file out of the work folder.
            let parked = state.parked().filter(|_| open.is_none()).map(Staged::inspect);
            drop(state);
            let handle = match (open, parked, place, &above) {
                (Some(handle), ..) => handle,
                (_, Some(parked), ..) => self.cache_upper(&current, parked?),
                (_, _, Some(place), Some((parent, dir))) if Arc::ptr_eq(parent, &place.parent) => {
                    let _guard = parent.directory()?.entries.read();
                    if !current.is_at(parent, &place.name) {
                        continue;
                    }
                    self.cache_upper(&current, upper.open(dir, &place.name, current.kind, access)?)
                }
                (_, _, Some(place), _) => {
                    waiting.push(place.parent);
                    continue;
                }
                (_, _, None, _) => {
                    // An ancestor was removed, so what waits for it has gone elsewhere since.
                    waiting.pop();
                    let is_stuck = |below: &Arc<Node>| {
                        below.parent().is_some_and(|parent| Arc::ptr_eq(&parent, &current))
                    };
                    if waiting.last().is_none_or(is_stuck) {
                        return Err(Errno::NOENT.into());
                    }
                    continue;
                }
            };
            waiting.pop();
            above = Some((current, handle));
        }
        Ok(above.ok_or(Errno::NOENT)?.1)
    }

    /// An anchor for `node`, whose name in `dir` is about to go. Its other names may go at the
    /// same time, so it gets one even if it has some.
    pub(crate) fn anchor_for(
        &self,
        upper: &Upper,
        node: &Node,
        dir: &Handle,
        name: &OsStr,
    ) -> Result<Option<Anchor>> {
        let mut state = node.state();
        if !state.has_upper() {
            return Ok(None);
        }
        let needs_name = upper.needs_names() && !node.is_dir();
        if needs_name {
            state.close(Layer::Upper);
        }
        let open = state.upper_handle().filter(|_| !needs_name);
        drop(state);
        let handle = match open {
            Some(handle) => handle,
            None => Arc::new(upper.open(dir, name, node.kind, Access::Inspect)?),
        };
        if let Some(_share_of_budget) = self.share_of_budget().filter(|_| !needs_name) {
            return Ok(Some(Anchor::Pinned { handle, _share_of_budget }));
        }
        // A removed directory is empty for good, so there is little to lose.
        if node.is_dir() {
            return Ok(None);
        }
        Ok(Some(Anchor::Parked(upper.work().stage_link(&handle)?)))
    }

    /// How many descriptors are open for nodes.
    pub(crate) fn open_descriptors(&self) -> usize {
        self.index.descriptors().open() + Arc::strong_count(&self.pins) - 1
    }

    pub(crate) fn share_of_budget(&self) -> Option<Arc<()>> {
        (Arc::strong_count(&self.pins) <= self.most_pins).then(|| self.pins.clone())
    }

    /// Makes the data of `node` reach the disk before the changes of names that follow.
    pub(crate) fn order_data(&self, upper: &Upper, node: &Arc<Node>) -> Result<()> {
        if node.kind != FileKind::File || !upper.is_durable() {
            return Ok(());
        }
        Ok(sys::order_data(&*self.upper_handle(node, Access::Read)?)?)
    }
}

/// Pipes and devices are the client's to open. The server never does.
pub(crate) fn require_file(node: &Node) -> Result<()> {
    match node.kind {
        FileKind::File => Ok(()),
        FileKind::Directory => Err(Errno::ISDIR.into()),
        _ => Err(Errno::INVAL.into()),
    }
}
