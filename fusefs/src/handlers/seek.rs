//! Answering `LSEEK`.
//!
//! A kernel asks without first sending what programs wrote to a shared mapping or, under
//! `writeback`, to the file. So each hole is flushed before it is reported.

use plyfs_overlay::{NodeId, Result, Seek, catch_panic};
use rustix::io::Errno;

use super::{Handlers, KernelCache};

/// Stands for the end of a file, which the kernel may know to be later than the server does.
const END: u64 = u64::MAX;

impl Handlers {
    pub(super) fn seek(&self, id: NodeId, offset: i64, whence: u32) -> Result<u64> {
        let (offset, what) = target(offset, whence)?;
        match (self.client.kernel_cache(), what) {
            (Some(cache), Seek::Data) => {
                cache.flush(id, offset..self.seek_or_end(id, offset, what)?)?
            }
            (Some(cache), Seek::Hole) => self.flush_to_next_hole(cache, id, offset)?,
            // A guest cannot be flushed. After this answer it takes the whole of each file for data.
            (None, _) if self.client.caches_data() && !self.overlay.is_read_only() => {
                return self.seek_or_end(id, offset, what).and(Err(Errno::NOSYS.into()));
            }
            (None, _) => {}
        }
        self.overlay.seek(id, offset, what)
    }

    /// Whether the seek may have to flush. An error is left for the seek itself to meet.
    pub fn may_meet_hole(&self, id: NodeId, offset: i64, whence: u32) -> bool {
        let is_all_data = || {
            let (offset, what) = target(offset, whence)?;
            let found = self.overlay.seek(id, offset, what)?;
            Result::Ok(match what {
                Seek::Data => found == offset,
                Seek::Hole => !self.writeback && found == self.overlay.metadata(id)?.size,
            })
        };
        !self.overlay.is_read_only() && !catch_panic(is_all_data).unwrap_or(false)
    }

    fn flush_to_next_hole(&self, cache: &dyn KernelCache, id: NodeId, offset: u64) -> Result<()> {
        let mut flushed = offset;
        loop {
            let start = match self.seek_or_end(id, offset, Seek::Hole)? {
                END => offset,
                start => start,
            };
            if start < flushed {
                return Ok(());
            }
            flushed = self.seek_or_end(id, start, Seek::Data)?.max(start + 1);
            cache.flush(id, start..flushed)?;
        }
    }

    fn seek_or_end(&self, id: NodeId, offset: u64, what: Seek) -> Result<u64> {
        match self.overlay.seek(id, offset, what) {
            Err(error) if error.is(Errno::NXIO) => Ok(END),
            other => other,
        }
    }
}

fn target(offset: i64, whence: u32) -> Result<(u64, Seek)> {
    let what = match whence {
        3 => Seek::Data,
        4 => Seek::Hole,
        _ => return Err(Errno::INVAL.into()),
    };
    Ok((offset.try_into().map_err(|_| Errno::NXIO)?, what))
}
