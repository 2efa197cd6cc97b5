//! Answering `LSEEK`.
//!
//! The kernel asks without first sending what programs wrote to a shared mapping or, under
//! `writeback`, to the file. Dropping its pages makes it send them, so that is done for each hole
//! before it is reported.

use std::ops::Range;

use fuser::{INodeNo, ReplyLseek};
use plyfs_overlay::protocol::{Intent, Kind, guarded, seek_target};
use plyfs_overlay::{Caller, NodeId, Overlay, Result, Seek};
use rustix::io::Errno;

use super::adapter::Adapter;
use super::backlog::is_draining;
use super::convert::node;

/// Stands for the end of a file, which the kernel may know to be later than the server does.
const END: u64 = u64::MAX;

impl Adapter {
    pub(crate) fn serve_seek(
        &self,
        caller: Caller,
        ino: INodeNo,
        (offset, whence): (i64, u32),
        reply: ReplyLseek,
    ) {
        let seek = move |adapter: &Self| {
            let work = |overlay: &Overlay| {
                let _held = adapter.admit(caller, ino, Intent::Use)?;
                match seek_target(offset, whence)? {
                    (offset, Seek::Data) => adapter.next_data(overlay, node(ino), offset),
                    (offset, Seek::Hole) => adapter.next_hole(overlay, node(ino), offset),
                }
            };
            adapter.serve(caller, Kind::Lseek, work, move |outcome| match outcome {
                Ok(offset) => reply.offset(offset as i64),
                Err(errno) => reply.error(errno),
            });
        };
        match self.may_meet_hole(node(ino), offset, whence) {
            // The pages come as requests, for which a worker must be left.
            true => self.seeks.add(self, Box::new(seek)),
            false => seek(self),
        }
    }

    fn next_data(&self, overlay: &Overlay, id: NodeId, offset: u64) -> Result<u64> {
        self.flush(id, offset..seek_or_end(overlay, id, offset, Seek::Data)?)?;
        overlay.seek(id, offset, Seek::Data)
    }

    fn next_hole(&self, overlay: &Overlay, id: NodeId, offset: u64) -> Result<u64> {
        let mut flushed = offset;
        loop {
            let start = match seek_or_end(overlay, id, offset, Seek::Hole)? {
                END => offset,
                start => start,
            };
            if start < flushed {
                return overlay.seek(id, offset, Seek::Hole);
            }
            flushed = seek_or_end(overlay, id, start, Seek::Data)?.max(start + 1);
            self.flush(id, start..flushed)?;
        }
    }

    /// An error is left for the seek itself to meet.
    fn may_meet_hole(&self, id: NodeId, offset: i64, whence: u32) -> bool {
        let is_all_data = || {
            let (offset, what) = seek_target(offset, whence)?;
            let found = self.overlay.seek(id, offset, what)?;
            Result::Ok(match what {
                Seek::Data => found == offset,
                Seek::Hole => !self.writeback && found == self.overlay.metadata(id)?.size,
            })
        };
        !self.overlay.is_read_only() && !guarded(is_all_data).unwrap_or(false)
    }

    /// Only the worker at the backlog may wait for the kernel.
    fn flush(&self, id: NodeId, range: Range<u64>) -> Result<()> {
        let notifier = self.notifier.get().filter(|_| is_draining() && !range.is_empty());
        // A length of 0 stands for all the rest.
        let length = if range.end == END { 0 } else { range.end.saturating_sub(range.start) };
        let flush = |notifier: &fuser::Notifier| {
            notifier.inval_inode(INodeNo(id.0), range.start as i64, length as i64)
        };
        Ok(notifier.map_or(Ok(()), flush)?)
    }
}

fn seek_or_end(overlay: &Overlay, id: NodeId, offset: u64, what: Seek) -> Result<u64> {
    match overlay.seek(id, offset, what) {
        Err(error) if error.is(Errno::NXIO) => Ok(END),
        other => other,
    }
}
