//! Lower folders that change while they are in use.
//!
//! `watch` learns what has changed, `rebind` makes the nodes follow, and `files` gives each reader
//! and each copy-up one version of a file.

mod files;
mod rebind;
mod watch;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::Mutex;
use plyfs_layer_index::Timestamp;

use self::watch::Watches;
use crate::inode::Node;

pub(crate) struct Live {
    watches: Watches,
    /// The files that are being copied up, which keep their names whatever the lowers do. Held
    /// while a node is bound anew. Only leaves are locked under it.
    copying: Mutex<Vec<Arc<Node>>>,
    start: Timestamp,
    /// How many files were looked up since the last read.
    unread: AtomicUsize,
}

impl Live {
    pub(crate) fn new() -> Self {
        let (copying, unread) = Default::default();
        Self { watches: Watches::new(), copying, start: Timestamp::now(), unread }
    }
}
