//! What a client that walks the tree is likely to ask for next, so that it can be given that first.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use plyfs_layer_index::{Entry, FileKind, Result};

use crate::inode::{Node, NodeId, Place};
use crate::overlay::Overlay;

/// A larger directory is not listed on a guess.
const LARGEST_DIRECTORY: u64 = 128 << 10;
/// How far back in a listing the file before another is looked for.
const MOST_PASSED: u32 = 8;

/// How a file that is being read stands to the one before it in its directory's listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadOrder {
    /// There is none before it.
    First,
    /// That one was read.
    Next,
    /// That one was not.
    Skipping,
}

#[doc(hidden)]
impl Overlay {
    /// Of a directory that the client has not listed: how many entries it holds, and how many more
    /// the lower layers have.
    pub fn held_and_unlisted(&self, dir: NodeId) -> Result<Option<(usize, usize)>> {
        let (_request, node) = self.start_read(dir)?;
        let was_listed = node.directory()?.was_listed.load(Relaxed);
        let Some(lower) = node.visible_lower().filter(|_| !was_listed) else { return Ok(None) };
        if self.tree.index.raw_metadata(&lower)?.size > LARGEST_DIRECTORY {
            return Ok(None);
        }
        let (held, all) = (node.known_count(), self.tree.index.names(&lower, 0)?.count());
        Ok(Some((held, all.saturating_sub(held))))
    }

    /// Where `id` is in the merged tree, relative to the root.
    pub fn path_of(&self, id: NodeId) -> Result<std::path::PathBuf> {
        Ok(self.tree.inodes.get(id)?.path())
    }

    /// The directory of the lower file `id`, if the client has listed that, and the file's place
    /// in the listing.
    pub fn read_order(&self, id: NodeId) -> Result<Option<(NodeId, u32, ReadOrder)>> {
        let (_request, node) = self.start_read(id)?;
        let Some(Place { parent, name }) = node.place() else { return Ok(None) };
        let Some(lower) = listed_lower(&parent) else { return Ok(None) };
        let Some(at) = self.tree.index.position(&lower, &name)? else { return Ok(None) };
        let earlier = self.tree.index.names(&lower, at.saturating_sub(MOST_PASSED))?;
        let earlier = earlier.take_while(|&(position, _)| position < at);
        let order = match earlier.filter_map(|(_, name)| known_file(&parent, name)).last() {
            None => ReadOrder::First,
            Some(file) if file.data_is_out.load(Relaxed) => ReadOrder::Next,
            Some(_) => ReadOrder::Skipping,
        };
        Ok(Some((NodeId(parent.id.load(Relaxed)), at, order)))
    }

    /// Up to `most` files that the client holds and has not read, from `start` on in the listing of `dir`.
    pub fn unread_files(&self, dir: NodeId, start: u32, most: usize) -> Result<Vec<(u32, NodeId)>> {
        let (_request, dir) = self.start_read(dir)?;
        let Some(lower) = listed_lower(&dir) else { return Ok(Vec::new()) };
        let files = self.tree.index.names(&lower, start)?.take(most).filter_map(|(at, name)| {
            let file = known_file(&dir, name).filter(|file| !file.data_is_out.load(Relaxed))?;
            Some((at, NodeId(file.id.load(Relaxed))))
        });
        Ok(files.collect())
    }

    /// Reads the whole of a lower file as [`read_with`](Self::read_with) does, and has `give` pass
    /// that many bytes to the client. Nothing is done if the file is longer than `most`, has changed
    /// lately, or the client may have any of its data or be about to write to it.
    pub fn read_unread(
        &self,
        id: NodeId,
        most: usize,
        read: impl FnMut(BorrowedFd<'_>, u64, Range<usize>) -> io::Result<usize>,
        give: impl FnOnce(usize),
    ) -> Result<()> {
        let (request, node) = self.start_read(id)?;
        let version = || self.tree.lower_only(&node).map(|lower| lower.version());
        let Some(before) = version() else { return Ok(()) };
        if !self.tree.is_at_rest(before) || node.data_is_out.swap(true, SeqCst) {
            return Ok(());
        }
        // While it is open, no other file can get its inode number, and so its id.
        let contents = self.contents_for_client(&node)?;
        let Some(size) = contents.size()?.try_into().ok().filter(|size| (1..=most).contains(size))
        else {
            return Ok(());
        };
        // A guess is not worth a download.
        if contents.is_supplied() {
            return Ok(());
        }
        let count = contents.read_with(0, size, read)?;
        self.tree.check_after_read(&node)?;
        // Giving may wait for a read of the client's, which may wait for a job.
        drop(request);
        if count == size && version() == Some(before) {
            give(size);
        }
        Ok(())
    }
}

fn listed_lower(dir: &Node) -> Option<Entry> {
    dir.directory().ok().filter(|it| it.was_listed.load(Relaxed))?;
    dir.visible_lower()
}

fn known_file(dir: &Node, name: &std::ffi::OsStr) -> Option<Arc<Node>> {
    dir.known_child(name).filter(|node| node.kind == FileKind::File)
}
