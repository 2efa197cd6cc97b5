//! Following changes to the lower layers: on request, or as they happen.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use plyfs_layer_index::{Result, Timestamp};

use crate::inode::NodeId;
use crate::overlay::Overlay;
use crate::tree::{Cause, Stale};

/// File times come from a clock that may be this many seconds behind.
const CLOCK_SLACK: i64 = 1;

impl Overlay {
    /// Shows the changes that were made to the lower layers since they were opened or last
    /// refreshed. Its time grows with the files that the client holds, and what has not changed
    /// stays in the client's cache. What cannot be looked up stays as it was, and gives an error.
    pub fn refresh(&self) -> Result<()> {
        self.tree.while_frozen(|reports| {
            let (last, now) = (self.recorder.refreshed(), Timestamp::now());
            let since = Timestamp { seconds: last.seconds - CLOCK_SLACK, ..last };
            self.tree.rebind(Cause::ChangedSince(since), reports)?;
            self.recorder.note_refresh(now);
            Ok(())
        })
    }

    /// Acts on the changes to [live lowers](crate::Config::live_lowers) as they happen, until
    /// [`stop_following`](Self::stop_following). Where nothing can be watched it returns at once.
    pub fn follow_lowers(&self) -> Result<()> {
        self.tree.follow_lowers()
    }

    /// Makes [`follow_lowers`](Self::follow_lowers) return.
    pub fn stop_following(&self) {
        self.tree.stop_following()
    }

    /// Acts on the changes to live lowers that are known by now, so that the next answer has them.
    pub fn catch_up(&self) -> Result<()> {
        self.tree.catch_up()
    }

    /// For a program that is about to start: it is to see all that the lowers have by now.
    #[doc(hidden)]
    pub fn catch_up_fully(&self) -> Result<()> {
        if !self.tree.is_live() {
            return self.refresh();
        }
        self.tree.catch_up()?;
        self.tree.check_all_unwatched();
        Ok(())
    }

    /// Says that the lowers have just got, at `path`, the file that the view showed there.
    #[doc(hidden)]
    pub fn note_applied(&self, path: &Path) {
        self.recorder.note_seen(&Path::new("/").join(path));
    }

    /// Says that no program which has used the view is still running. So none can write what it read
    /// of a lower file that has changed since.
    #[doc(hidden)]
    pub fn forget_readers(&self) {
        self.recorder.begin_anew();
    }

    /// How long the client may keep what it is told of `id` and of the names in it, if it will not
    /// hear of their changes.
    pub fn cache_limit(&self, id: NodeId) -> Option<Duration> {
        self.tree.cache_limit(id)
    }

    /// Whether `id` is a file of a live lower, so that its size may not be what the client was told.
    pub fn may_change_unseen(&self, id: NodeId) -> bool {
        self.tree.is_live() && self.tree.inodes.get(id).is_ok_and(|node| !node.has_upper())
    }

    /// Where to write what the client appends at `offset`, which it takes for the end of the file.
    pub fn true_end(&self, id: NodeId, offset: u64) -> Result<u64> {
        if !self.tree.is_live() {
            return Ok(offset);
        }
        let (_request, node) = self.start_write(id)?;
        if node.has_upper() && !node.size_was_stale.load(Relaxed) {
            return Ok(offset);
        }
        let end = self.change(|writer| writer.writable(&node))?.metadata()?.size;
        if end != offset {
            node.size_was_stale.store(true, Relaxed);
            self.tree.report(&node, Stale::Data);
        }
        Ok(end)
    }
}
