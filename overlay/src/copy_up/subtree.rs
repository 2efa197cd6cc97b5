//! Making a directory independent of the lower layers, so that it can move without a redirect.
//!
//! Each step leaves the merged tree as it was: entries are copied up in place, and a directory turns
//! opaque only when nothing in it comes from below any more.

use std::ffi::OsString;
use std::sync::Arc;

use foldhash::HashSet;
use plyfs_host::{Access, Object};
use plyfs_layer_index::markers::{OPAQUE, ORIGIN, REDIRECT};
use plyfs_layer_index::{FileKind, Result};
use rustix::io::Errno;

use super::Writer;
use super::file::Need;
use crate::inode::Node;
use crate::sys;
use crate::sys::unless_killed;
use crate::tree::{Dir, Slot, Stale};

/// The most that one rename copies. The client's kernel keeps other renames and lookups waiting
/// meanwhile. Past these it gets `EXDEV`, as from kernel overlayfs, and `mv` copies file by file.
const MOST_ENTRIES: usize = 4096;
const MOST_BYTES: u64 = 256 << 20;

impl Writer<'_> {
    /// Copies up all that is in the directories `tops`. The copies show only once all are made, so
    /// a failure gives their space back, and they reach the disk together.
    pub(crate) fn copy_up_entries(&self, tops: Vec<Arc<Node>>) -> Result<()> {
        let mut copies = Vec::new();
        for node in self.entries_to_copy(tops)? {
            let Some(source) = self.tree.lower_only(&node) else { continue };
            let (staged, file, copy) = self.stage_copy(&node, &source, Need::Data)?;
            if copy.size > 0 && self.upper.is_durable() {
                sys::start_writing(&file)?;
            }
            copies.push((node, staged, copy));
            if copies.len() % 64 == 0 {
                unless_killed()?;
            }
        }
        for (_, staged, _) in copies.iter().filter(|(.., copy)| copy.size > 0) {
            self.upper.sync(&staged.inspect()?)?;
        }
        for (node, staged, copy) in copies {
            let file = self.upper.open(staged.at().0, staged.at().1, node.kind, Access::Inspect)?;
            let ready = Some((staged, file.into(), copy));
            unless_removed(&node, self.copy_up_with(&node, Need::Data, ready))?;
        }
        Ok(())
    }

    /// Each once, and parents first.
    fn entries_to_copy(&self, mut found: Vec<Arc<Node>>) -> Result<Vec<Arc<Node>>> {
        let (mut seen, mut bytes, mut next) = (HashSet::default(), 0_u64, 0);
        while let Some(node) = found.get(next).cloned() {
            next += 1;
            if !node.is_dir() {
                continue;
            }
            for name in self.tree.reading(&node, |dir| self.tree.all_names(dir))? {
                let Some(child) = self.tree.child(&node, &name)? else { continue };
                let lower = child.visible_lower();
                let Some(lower) = lower.filter(|_| seen.insert(Arc::as_ptr(&child))) else {
                    continue;
                };
                if child.kind == FileKind::File {
                    let real = self.tree.index.metadata(&lower)?;
                    bytes = bytes.saturating_add(real.size.min(real.blocks.saturating_mul(512)));
                }
                if seen.len() > MOST_ENTRIES || bytes > MOST_BYTES {
                    return Err(Errno::XDEV.into());
                }
                found.push(child);
            }
        }
        Ok(found)
    }

    pub(crate) fn copy_up_subtree(&self, top: &Arc<Node>) -> Result<()> {
        let mut open: Vec<(Arc<Node>, Vec<OsString>)> = Vec::new();
        let mut next = Some(top.clone());
        loop {
            if let Some(node) = next.take().filter(|node| !node.is_all_upper()) {
                unless_removed(&node, self.copy_up(&node, Need::Data))?;
                if node.is_dir() {
                    let names = self.tree.reading(&node, |dir| self.tree.all_names(dir))?;
                    open.push((node, names));
                }
            }
            let Some((dir, names)) = open.last_mut() else { return Ok(()) };
            match names.pop() {
                Some(name) => next = self.tree.child(dir, &name)?,
                None => {
                    // The copies must be on the disk before the marker that hides their originals.
                    let sealed = self
                        .tree
                        .reading(dir, |dir| dir.sync(self.upper))
                        .and_then(|()| self.seal(self.tree.lock([&*dir])?.dir(dir)?));
                    unless_removed(dir, sealed)?;
                    open.pop();
                }
            }
        }
    }

    /// Makes `dir` opaque and deletes its whiteouts. No entry of it may come from below.
    pub(crate) fn seal(&self, dir: &Dir<'_>) -> Result<()> {
        let handle = dir.writable()?;
        let object = Object::Open(handle);
        if let Some(lower) = &dir.lower {
            let ino = dir.node.state().ino;
            if !self.tree.keep_number(self.upper, object, &handle.metadata()?, lower, ino)? {
                self.tree.inodes.pin(dir.node, ino, ino);
            }
            // The kernel lists the whiteouts of an opaque directory unless it has an origin, and a
            // crash may leave some. An empty origin stands for an unknown one.
            if self.upper.marker(object, ORIGIN)?.is_none() {
                self.upper.set_marker(object, ORIGIN, b"")?;
            }
            let no_lookups = self.tree.exclude_lookups();
            self.upper.set_marker(object, OPAQUE, b"y")?;
            dir.node.state().leave_lower();
            drop(no_lookups);
            self.tree.report(dir.node, Stale::Attributes);
            self.upper.remove_marker(object, REDIRECT)?;
        } else if self.upper.has_opaque_file(handle)? {
            // That file goes with the whiteouts.
            self.upper.set_marker(object, OPAQUE, b"y")?;
        }
        self.upper.keeping_times(handle, || {
            for name in self.tree.names_in_upper(dir)? {
                if matches!(self.tree.find(dir, &name)?, Slot::Whiteout) {
                    self.upper.remove((handle, &name), FileKind::CharDevice)?;
                }
            }
            Ok(())
        })
    }
}

/// What another request has removed meanwhile needs no copy.
fn unless_removed(node: &Node, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.is(Errno::NOENT) && node.is_removed() => Ok(()),
        other => other,
    }
}
