//! One version of a lower file for each reader and each copy-up.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use plyfs_layer_index::{Entry, Error, FileKind, Metadata, Result, Version};
use rustix::io::Errno;

use super::Live;
use crate::inode::{Anchor, Layer, Node, Place};
use crate::tree::Tree;
use crate::tree::lookup::Slot;
use crate::tree::stale::Stale;

/// A larger file is read in several requests, between which its descriptor must stay open.
const READ_AT_ONCE: u64 = 128 << 10;
/// After so many lookups of files without a read, the client is taken to be scanning.
const MOST_UNREAD: usize = 32;

/// Keeps a file under its name while it is copied up.
pub(crate) struct Copying<'a>(&'a Live, &'a Arc<Node>);

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        let mut all = self.0.copying.lock();
        let at = all.iter().position(|node| Arc::ptr_eq(node, self.1));
        at.map(|at| all.swap_remove(at));
    }
}

impl Tree {
    /// The attributes of the lower entry of `node`.
    pub(crate) fn lower_metadata(&self, node: &Node, lower: &Entry) -> Result<Metadata> {
        let real = self.index.metadata(lower).map_err(|error| self.as_missing(error))?;
        if self.live.is_some() && real.kind != node.kind {
            return Err(Errno::NOENT.into());
        }
        self.note_version(node, lower, Version::from(&real));
        Ok(real)
    }

    /// A name that has just gone, or gone to another type of file, is no fault in a live lower.
    pub(crate) fn as_missing(&self, error: Error) -> Error {
        let has_gone = error.is(Errno::STALE) || error.is(Errno::LOOP);
        if self.live.is_some() && has_gone { Errno::NOENT.into() } else { error }
    }

    /// The client opens files without a word, but it looks most of them up first. So a file is opened
    /// then, unless the client has been reading none, as `git status` does, and the file is at rest.
    /// Returns `real` if those are the attributes of what a reader will get.
    pub(crate) fn open_if_likely_read(
        &self,
        node: &Arc<Node>,
        real: Option<Metadata>,
    ) -> Option<Metadata> {
        let Some(live) = self.live.as_ref().filter(|_| node.kind == FileKind::File) else {
            return real;
        };
        let is_at_rest = real.as_ref().is_some_and(|real| self.is_at_rest(Some(real.into())));
        let is_scan = live.unread.fetch_add(1, Relaxed) >= MOST_UNREAD;
        if is_scan && is_at_rest || !self.expect_reader(node) {
            return real;
        }
        let opened = self.lower_only(node).map(|lower| self.index.version_now(&lower));
        real.filter(|real| matches!(opened, Some(Ok(version)) if version == Version::from(real)))
    }

    /// Whether a lower file has not changed since some time before the view began.
    pub(crate) fn is_at_rest(&self, version: Option<Version>) -> bool {
        let live = self.live.as_ref().zip(version);
        live.is_none_or(|(live, version)| version.ctime.seconds < live.start.seconds)
    }

    /// A file that cannot be opened gives its error to whoever reads it.
    pub(crate) fn expect_reader(&self, node: &Arc<Node>) -> bool {
        node.kind == FileKind::File && !node.has_upper() && self.contents(node).is_ok()
    }

    /// Comes after each read, whose data may be newer than the last event.
    pub(crate) fn check_after_read(&self, node: &Node) -> Result<()> {
        let Some(live) = &self.live else { return Ok(()) };
        live.unread.store(0, Relaxed);
        let Some(lower) = self.lower_only(node).filter(Entry::is_pinned) else { return Ok(()) };
        let now = self.index.version_now(&lower)?;
        self.note_version(node, &lower, now);
        // The other half of the budget is for files that have lost their names.
        if now.size > READ_AT_ONCE && Arc::strong_count(&self.pins) <= self.most_pins / 2 {
            self.without_name(node);
        }
        Ok(())
    }

    pub(crate) fn note_version(&self, node: &Node, lower: &Entry, now: Version) {
        if self.live.is_none() || lower.version().is_none_or(|seen| seen == now) {
            return;
        }
        let mut state = node.state();
        let current = state.lower().map(|lower| lower.in_version(now));
        state.set_lower(current);
        drop(state);
        self.report(node, Stale::Data);
    }

    /// Makes a lower file independent of its name, if it is open and the budget has room.
    pub(super) fn without_name(&self, node: &Node) -> Option<Entry> {
        let mut state = node.state();
        let lower = state.lower().filter(|_| !state.has_upper())?.clone();
        // A file of an image has no version, and never goes.
        if lower.is_pinned() || lower.version().is_none() {
            return Some(lower);
        }
        let pinned = lower.through(state.cached(Layer::Lower)?, Some(self.share_of_budget()?));
        state.set_lower(Some(pinned.clone()));
        Some(pinned).filter(Entry::is_pinned)
    }

    /// Kernel overlayfs copies a file up when it is opened for writing, and the copy then hides what
    /// becomes of the lower file. So a file that is changed takes back a name that it has lost below.
    pub(crate) fn keep_name_for_copy<'a>(
        &'a self,
        node: &'a Arc<Node>,
    ) -> Result<Option<Copying<'a>>> {
        let Some(live) = self.live.as_ref().filter(|_| !node.is_dir()) else { return Ok(None) };
        live.copying.lock().push(node.clone());
        let copying = Some(Copying(live, node));
        let Place { parent, name } = match node.state().anchor.as_deref() {
            Some(Anchor::Displaced(place)) => place.clone(),
            _ => return Ok(copying),
        };
        let locked = self.lock([&parent])?;
        let slot = self.find(locked.dir(&parent)?, &name)?;
        let all = live.copying.lock();
        let gives_way = |other: &Arc<Node>| {
            !other.is_dir() && !other.has_upper() && !all.iter().any(|it| Arc::ptr_eq(it, other))
        };
        match slot {
            Slot::Empty if !parent.is_removed() => self.report(&parent, Stale::Absence(&name)),
            Slot::Taken(other, _) if gives_way(&other) => {
                self.displace(&parent, &name, &other, self.without_name(&other));
            }
            _ => return Ok(copying),
        }
        parent.adopt(&name, node)?;
        self.report(&parent, Stale::Listing);
        self.report(node, Stale::Attributes);
        Ok(copying)
    }
}
