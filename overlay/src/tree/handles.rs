//! Descriptors for nodes: opened on demand, cached within a budget, and held for removed files.
//!
//! Clients need not say when they open or close a file, so a file may be in use until they forget it.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_layer_index::host::{Access, Cached, Contents, Descriptors, Handle, PORTABLE};
use plyfs_layer_index::{FileKind, Result};
use rustix::io::Errno;

use crate::copy_up::Need;
use crate::inode::{Node, Place, State, Storage};
use crate::overlay::Overlay;
use crate::upper::Upper;
use crate::work::Staged;

/// What keeps a file without a name within reach.
pub(crate) enum Anchor {
    /// A descriptor that stays open.
    Pinned { handle: Arc<Handle>, _share_of_budget: Arc<()> },
    /// A link in the work folder, which costs no descriptor.
    Parked(Staged),
    /// Where a lower file was until it was replaced or deleted below. Its entry keeps it open.
    Displaced(Place),
}

impl State {
    fn upper_handle(&self) -> Option<Arc<Handle>> {
        self.cached_of(false).or_else(|| match self.anchor.as_deref() {
            Some(Anchor::Pinned { handle, .. }) => Some(handle.clone()),
            _ => None,
        })
    }

    pub(crate) fn lower_data(&self) -> Option<Arc<Handle>> {
        self.cached_of(true)
    }

    fn cached_of(&self, lower: bool) -> Option<Arc<Handle>> {
        if self.caches_lower == lower { self.cached.get() } else { None }
    }

    pub(crate) fn cache_upper(&mut self, descriptors: &Descriptors, handle: Arc<Handle>) {
        (self.cached, self.caches_lower) = (Cached::new(descriptors, handle), false);
    }

    /// Once the upper layer has all of the file.
    pub(crate) fn leave_lower(&mut self) {
        (self.storage, self.lower) = (Storage::Upper, None);
        if self.caches_lower {
            self.cached = Cached::default();
        }
    }

    /// After the file has lost the name by which a portable handle may know it.
    pub(crate) fn forget_name(&mut self) {
        if PORTABLE && !self.caches_lower {
            self.cached = Cached::default();
        }
    }

    /// Returns the anchor from before, to be dropped outside the node's lock.
    pub(crate) fn set_anchor(&mut self, anchor: Option<Anchor>) -> Option<Box<Anchor>> {
        std::mem::replace(&mut self.anchor, anchor.map(Box::new))
    }

    pub(crate) fn parked(&self) -> Option<&Staged> {
        match self.anchor.as_deref() {
            Some(Anchor::Parked(staged)) => Some(staged),
            _ => None,
        }
    }
}

impl Overlay {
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
        let (lower, open) = (state.visible_lower(), state.lower_data());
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
            let mut state = node.state();
            if state.storage != Storage::Upper {
                (state.cached, state.caches_lower) = (cached, true);
            }
        }
        Ok(contents)
    }

    pub(crate) fn cache_upper(&self, node: &Node, handle: Handle) -> Arc<Handle> {
        let handle = Arc::new(handle);
        node.state().cache_upper(self.index.descriptors(), handle.clone());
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
        if state.storage == Storage::Lower {
            return Ok(None);
        }
        let needs_name = upper.needs_names() && !node.is_dir();
        if needs_name && !state.caches_lower {
            state.cached = Cached::default();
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

    /// Keeps a removed file within reach while its name goes from the topmost lower layer.
    pub(crate) fn outlive_lower_name(&self, upper: &Upper, node: &Arc<Node>) -> Result<()> {
        let lower = node.state().visible_lower().filter(|_| node.kind == FileKind::File);
        match lower.map_or(Ok(None), |lower| self.index.pin(&lower, || self.share_of_budget()))? {
            Some(pinned) => drop(node.state().lower.replace(pinned)),
            None => self.copy_up(upper, node, Need::Data)?,
        }
        Ok(())
    }

    pub(crate) fn share_of_budget(&self) -> Option<Arc<()>> {
        (Arc::strong_count(&self.pins) <= self.policy.most_pins).then(|| self.pins.clone())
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
