//! Syncing, and getting a file's data to the disk before the name that a rename gives it.
//!
//! A program may have called `syncfs` in between, which a client may not pass on. A file that replaces
//! another is written out at once, as ext4 does where it sees the other. One that takes a free name
//! endangers nothing old, and is written out if the program syncs its directory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLockReadGuard;
use plyfs_host::Access;
use plyfs_layer_index::{FileKind, Result};

use crate::inode::{Node, NodeId};
use crate::overlay::Overlay;
use crate::upper::Upper;

impl Overlay {
    /// Before `dir` is synced. Each file stays noted until it is written, for a sync that races this.
    fn order_arrivals(&self, upper: &Upper, dir: &Arc<Node>) -> Result<()> {
        let ino = dir.state().ino;
        let (count, names) = upper.arrivals().in_directory(ino);
        let all = || self.tree.reading(dir, |dir| self.tree.names_in_upper(dir));
        for name in names.map_or_else(all, Ok)? {
            match self.tree.child(dir, &name) {
                Ok(Some(node)) if node.has_upper() => self.tree.order_data(upper, &node)?,
                // What the mount refuses to show was not renamed through it.
                Err(error) if !error.is_refusal() => return Err(error),
                _ => {}
            }
        }
        upper.arrivals().note_written(ino, count);
        Ok(())
    }

    /// Waits until a file or directory is on the disk: with `data_only`, what reading it needs.
    pub fn sync(&self, id: NodeId, data_only: bool) -> Result<()> {
        let (mut request, node) = self.start_read(id)?;
        let Some(upper) =
            self.tree.upper().ok().filter(|upper| upper.is_durable() && node.has_upper())
        else {
            return Ok(());
        };
        if node.is_dir() {
            self.order_arrivals(upper, &node)?;
        }
        if matches!(node.kind, FileKind::File | FileKind::Directory) {
            let file = self.tree.upper_handle(&node, Access::Read)?;
            // It may take long, and every read would queue behind a job that waits for it.
            let synced = RwLockReadGuard::unlocked(&mut request, || file.sync(data_only));
            synced.map_err(|errno| upper.explain(errno.into()))?;
        }
        self.sync_copied_names(upper, &node)
    }

    /// What `fsync` does on macOS: the file reaches the drive, which may keep it in its cache.
    #[doc(hidden)]
    pub fn write_out(&self, id: NodeId) -> Result<()> {
        let (mut request, node) = self.start_read(id)?;
        let upper = self.tree.upper().ok().filter(|upper| upper.is_durable() && node.has_upper());
        let (Some(upper), FileKind::File) = (upper, node.kind) else { return Ok(()) };
        let file = self.tree.upper_handle(&node, Access::Read)?;
        let written = RwLockReadGuard::unlocked(&mut request, || file.write_out());
        written.map_err(|errno| upper.explain(errno.into()))
    }

    /// Writes the upper layer's files to the disk, and nothing else of its filesystem.
    pub fn sync_all(&self) -> Result<()> {
        self.tree.upper().ok().map_or(Ok(()), Upper::sync_all)
    }

    /// To the program these names were always there, so it will not sync their directories.
    fn sync_copied_names(&self, upper: &Upper, node: &Arc<Node>) -> Result<()> {
        for dir in node.lineage().skip(1) {
            let directory = dir.directory()?;
            if !directory.unsynced.load(Relaxed) {
                continue;
            }
            // Locked, so that the flag falls only once every copy that raised it is safe.
            self.tree.reading(&dir, |locked| {
                locked.sync(upper)?;
                directory.unsynced.store(false, Relaxed);
                Ok(())
            })?;
        }
        Ok(())
    }
}
