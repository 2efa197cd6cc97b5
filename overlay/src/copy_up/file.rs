//! Giving a lower file its own copy in the upper layer.
//!
//! The copy is made whole in the work folder and then renamed into place, so a crash at any step
//! leaves the lower file showing. Only the rename happens under a directory's lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use plyfs_host::{Access, Cached, Handle, Object, PORTABLE};
use plyfs_layer_index::markers::{IMPURE, METACOPY, REDIRECT};
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{Entry, Error, FileKind, Result};
use rustix::io::Errno;

use super::{Writer, copy_xattrs};
use crate::inode::{Anchor, Backing, Layer, Node, Place, UpperFile};
use crate::records::Cover;
use crate::sys;
use crate::tree::{Dir, Stale};
use crate::upper::copy_data;
use crate::work::{Shape, Staged};

const COPY_ATTEMPTS: u32 = 8;

/// What the upper layer must hold for the change to come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Attributes,
    Data,
    /// The file is about to be cut to this length.
    DataUpTo(u64),
}

/// What a node takes over when its copy is shown.
pub(crate) struct Copy {
    file: UpperFile,
    /// It leaves its data or its entries below.
    needs_lower: bool,
    ino: u64,
    /// Whether a lookup would give it `ino` too.
    is_found_again: bool,
    /// How much data came along.
    pub(crate) size: u64,
}

/// A copy in the work folder, and its open file.
pub(crate) type StagedCopy = (Staged, Arc<Handle>, Copy);

impl Writer<'_> {
    /// No lock may be held.
    pub(crate) fn copy_up(&self, node: &Arc<Node>, need: Need) -> Result<()> {
        self.copy_up_with(node, need, None)
    }

    /// The same, with a copy that is `ready` and synced.
    pub(super) fn copy_up_with(
        &self,
        node: &Arc<Node>,
        need: Need,
        ready: Option<StagedCopy>,
    ) -> Result<()> {
        match node.state().backing() {
            Backing::Upper { .. } | Backing::Merged { .. } => return Ok(()),
            Backing::Metacopy { .. } if need == Need::Attributes => return Ok(()),
            _ => {}
        }
        let _keeps_name = self.tree.keep_name_for_copy(node)?;
        if self.shares_names(node) {
            self.find_all_names(node)?;
        }
        let places = node.state().places.clone();
        for place in places.iter() {
            let missing: Vec<_> =
                place.parent.lineage().take_while(|dir| !dir.has_upper()).collect();
            for dir in missing.iter().rev() {
                self.copy_up_alone(dir, Need::Attributes, None)?;
            }
        }
        self.copy_up_alone(node, need, ready)
    }

    fn copy_up_alone(&self, node: &Arc<Node>, need: Need, ready: Option<StagedCopy>) -> Result<()> {
        let _copying = node.copying.lock();
        let state = node.state();
        let (has_upper, source) = (state.has_upper(), state.visible_lower());
        drop(state);
        match source {
            Some(source) if !has_upper => {
                let is_synced = ready.is_some();
                let staged = ready.map_or_else(|| self.stage_copy(node, &source, need), Ok)?;
                let (keeps_number, size) = (staged.2.file.copied, staged.2.size);
                if size > 0 && !is_synced {
                    self.upper.sync(&staged.1)?;
                }
                match self.shares_names(node) {
                    true => self.publish_under_all_names(node, staged)?,
                    false => self.publish(node, staged)?,
                }
                self.copied.files.fetch_add(1, Relaxed);
                sys::probes::copied_up(|| node.path(), size);
                // The client knows what it changed, but not of a new link count or inode number.
                if node.is_dir() || !keeps_number {
                    self.tree.report(node, Stale::Attributes);
                }
                if let Some(parent) = node.parent().filter(|_| !node.is_dir() && !keeps_number) {
                    self.tree.report(&parent, Stale::Listing);
                }
            }
            Some(source) if !node.is_dir() && need != Need::Attributes => {
                self.fill_in_data(node, &source, need)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Its data must be synced before it shows.
    pub(super) fn stage_copy(
        &self,
        node: &Arc<Node>,
        source: &Entry,
        need: Need,
    ) -> Result<StagedCopy> {
        self.stage_one_version(node, source, need, |source| self.try_copy(node, source, need))
    }

    fn try_copy(&self, node: &Arc<Node>, source: &Entry, need: Need) -> Result<StagedCopy> {
        let lower = self.tree.index.metadata(source)?;
        if lower.kind != node.kind {
            return Err(Errno::STALE.into());
        }
        let target = (lower.kind == FileKind::Symlink)
            .then(|| self.tree.index.read_link(source))
            .transpose()?;
        let shape = Shape {
            kind: lower.kind,
            rdev: lower.rdev,
            target: target.as_deref().unwrap_or_default(),
        };
        let wanted = StoredStat::of(&lower);
        let is_file = lower.kind == FileKind::File;
        let defer_data = is_file
            && need == Need::Attributes
            && self.tree.index.rules().metacopy
            && !self.shares_names(node);
        let length = match need {
            Need::DataUpTo(length) => length.min(lower.size),
            _ => lower.size,
        };
        if !node.is_removed() {
            let cover = if length < lower.size { Cover::Other } else { Cover::WholeCopy };
            self.recorder.stamp_copy(self.tree, node, source, &lower, cover)?;
        }
        let has_data = is_file && !defer_data && length > 0;

        // Whatever stops a clone and matters stops the copy too.
        let whole =
            (PORTABLE && has_data && length == lower.size).then(|| self.tree.contents(node));
        let clone = whole
            .transpose()?
            .and_then(|data| self.upper.work().stage_clone(data.as_whole()?).ok());
        let is_clone = clone.is_some();
        let (staged, file) = clone.map_or_else(|| self.upper.stage(&wanted, shape), Ok)?;
        let (object, real) = (Object::Open(&file), file.metadata()?);
        if is_clone {
            self.copied.bytes.fetch_add(length, Relaxed);
        } else if defer_data {
            rustix::fs::ftruncate(&file, lower.size)?;
            self.upper.set_marker(object, METACOPY, b"")?;
        } else if has_data {
            self.copied
                .bytes
                .fetch_add(copy_data(&self.tree.contents(node)?, &file, length)?, Relaxed);
        }

        // After the data and in this order, because a write or a new owner clears setuid bits and
        // capabilities.
        let stat = self.upper.give_owner(&file, &wanted)?;
        let bare =
            copy_xattrs((&self.tree.index, source), self.tree.lower_xattr_names(source)?, &file)?;
        let (shown, own) = (node.state().ino, self.tree.inodes.numbering.of(&real));
        // A copy of just one name of a hard-linked file is another file, and must not share its number.
        let keeps_number = self.tree.keeps_links_of(source)
            || !lower.is_hard_linked()
            || self.tree.inodes.is_pinned(shown);
        let (ino, is_found_again) = match keeps_number {
            // A merged directory finds its number by merging.
            true => (
                shown,
                node.is_dir() || self.tree.keep_number(self.upper, object, &real, source, shown)?,
            ),
            false if self.tree.inodes.is_pinned(own) => (self.tree.inodes.numbering.spare(), false),
            false => (own, true),
        };
        if ino != own {
            self.tree.inodes.numbering.release(own, |_| true);
        }
        self.upper.give_permissions(&file, &wanted, stat)?;
        // A copy that was cut short is the truncated file already, and must not look untouched.
        if length == lower.size {
            sys::restore_times(&file, &lower)?;
        }
        let (needs_lower, size) = (defer_data || node.is_dir(), if has_data { length } else { 0 });
        let known = UpperFile { copied: keeps_number, stat, bare, no_setid: false };
        Ok((staged, Arc::new(file), Copy { file: known, needs_lower, ino, is_found_again, size }))
    }

    pub(crate) fn publish(&self, node: &Arc<Node>, (staged, file, copy): StagedCopy) -> Result<()> {
        if let Some(Place { parent, name }) = node.place() {
            let locked = self.tree.lock([&parent])?;
            if node.is_at(&parent, &name) {
                let dir = locked.dir(&parent)?;
                self.expect_copies(dir)?;
                return self.upper.keeping_times(dir.writable()?, || {
                    self.upper.publish(staged, (dir.writable()?, &name))?;
                    self.take_over(node, file, copy, None);
                    Ok(())
                });
            }
        }
        if node.is_dir() {
            return Err(Errno::NOENT.into());
        }
        // The file was removed but is still open, so its copy stays in the work folder.
        self.take_over(node, file, copy, Some(Anchor::Parked(staged)));
        Ok(())
    }

    /// Readies `dir` for an entry whose inode number comes from a lower layer. The kernel looks
    /// for such entries in marked directories only.
    pub(crate) fn expect_copies(&self, dir: &Dir<'_>) -> Result<()> {
        let directory = dir.node.directory()?;
        if !directory.impure.load(Relaxed) {
            self.upper.set_marker(Object::Open(dir.writable()?), IMPURE, b"y")?;
            directory.impure.store(true, Relaxed);
        }
        directory.unsynced.store(true, Relaxed);
        Ok(())
    }

    /// From here on every descriptor and mapping of the client's reaches the copy.
    pub(super) fn take_over(
        &self,
        node: &Arc<Node>,
        file: Arc<Handle>,
        copy: Copy,
        anchor: Option<Anchor>,
    ) {
        if !copy.is_found_again && anchor.is_none() {
            self.tree.inodes.pin(node, copy.ino, copy.ino);
        }
        let mut state = node.state();
        let lower = state.visible_lower().filter(|_| copy.needs_lower);
        state.set_backing(copy.file.over(lower));
        state.cache(Layer::Upper, Cached::new(self.tree.index.descriptors(), file));
        state.set_anchor(anchor);
        state.ino = copy.ino;
    }

    /// Gives a metacopy file its data. It stays one until its marker goes, which is the last step.
    fn fill_in_data(&self, node: &Arc<Node>, source: &Entry, need: Need) -> Result<()> {
        let file = self.tree.upper_handle(node, Access::Write)?;
        let (object, before) = (Object::Open(&file), self.upper.metadata(&file)?);
        let note = self.upper.note_filling(&file, &before)?;
        let fill = || {
            if need == Need::DataUpTo(0) {
                rustix::fs::ftruncate(&*file, 0)?;
            } else {
                let copied = copy_data(&self.tree.index.open_data(source)?, &file, before.size)?;
                self.copied.bytes.fetch_add(copied, Relaxed);
                self.upper.put_back(&file, note.at().1)?;
                self.upper.sync(&file)?;
            }
            let no_lookups = self.tree.exclude_lookups();
            self.upper.remove_marker(object, METACOPY).map(|()| no_lookups)
        };
        let no_lookups = match fill() {
            Ok(guard) => guard,
            Err(error) => return self.upper.put_back(&file, note.at().1).and(Err(error)),
        };
        node.state().leave_lower();
        self.upper.remove_marker(object, REDIRECT)?;
        drop(no_lookups);
        let size = if need == Need::DataUpTo(0) { 0 } else { before.size };
        sys::probes::copied_up(|| node.path(), size);
        // The write to come may be synced as data only, which need not take the marker along.
        self.upper.sync(&file)
    }

    /// Has `stage` copy `source` until that did not change meanwhile.
    fn stage_one_version(
        &self,
        node: &Arc<Node>,
        source: &Entry,
        need: Need,
        stage: impl Fn(&Entry) -> Result<StagedCopy>,
    ) -> Result<StagedCopy> {
        if !self.tree.is_live() || node.kind != FileKind::File || source.version().is_none() {
            return stage(source).map_err(|error| self.tree.as_missing(error));
        }
        self.tree.expect_reader(node);
        let source = &self.tree.lower_only(node).unwrap_or_else(|| source.clone());
        for attempt in 1..=COPY_ATTEMPTS {
            let before = self.tree.index.version_now(source)?;
            let staged = stage(source).map_err(|error| self.tree.as_missing(error));
            let after = self.tree.index.version_now(source)?;
            // A log never rests, but its beginning is a version that it had.
            let has_grown = attempt > COPY_ATTEMPTS / 2 && after.size > before.size;
            if before == after || staged.is_ok() && (has_grown || need == Need::DataUpTo(0)) {
                self.tree.note_version(node, source, after);
                return staged;
            }
        }
        let cause = format!("{:?} changed each time that it was copied up; try again", node.path());
        Err(Error::because(Errno::BUSY, cause))
    }
}
