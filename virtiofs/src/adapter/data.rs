//! The contents of files. They move between the file and guest memory with no copy between.

use fuse_backend_rs::abi::fuse_abi::{
    CopyFileRangeIn, LseekIn, LseekOut, OpenOptions, OpenOut, ReadIn, WRITE_KILL_PRIV, WriteIn,
    WriteOut,
};
use plyfs_overlay::protocol::{LONGEST_COPY, seek_target, sync_after_write};
use plyfs_overlay::{NodeId, Result};
use rustix::io::Errno;

use super::message::{Reply, Request, op};
use super::{Adapter, Cache};
use crate::sys;

impl Adapter {
    /// Nothing is opened. The guest takes `ENOSYS` for success, caches all, and never asks again.
    pub(super) fn open(&self, request: &Request<'_>) -> Result<Reply> {
        match (self.options.cache, request.header.opcode) {
            (Cache::Always, _) | (Cache::Metadata, op::OPENDIR) => Err(Errno::NOSYS.into()),
            (_, op::OPENDIR) => Ok(Reply::of(OpenOut::default())),
            _ => Ok(Reply::of(self.opened())),
        }
    }

    pub(super) fn opened(&self) -> OpenOut {
        let flags = match self.options.cache {
            Cache::Always => OpenOptions::KEEP_CACHE,
            Cache::Auto => OpenOptions::empty(),
            Cache::Metadata | Cache::Never => OpenOptions::DIRECT_IO,
        };
        OpenOut { open_flags: flags.bits(), ..OpenOut::default() }
    }

    pub(super) fn read(&self, request: &mut Request<'_>) -> Result<Reply> {
        let ReadIn { offset, size, .. } = request.take()?;
        request.require_room(size as usize)?;
        let read =
            self.overlay.read_with(request.node(), offset, size as usize, |file, at, part| {
                sys::read(file, &request.room.range(part.start, part.len()).0, at)
            });
        read.map(Reply::InPlace)
    }

    pub(super) fn write(&self, request: &mut Request<'_>) -> Result<Reply> {
        let WriteIn { offset, size, fuse_flags, flags, .. } = request.take()?;
        request.require_room(size_of::<WriteOut>())?;
        let data = request.data(size as usize)?;
        // Only the guest knows its caller's further groups. Where they cost a file its setgid bit, it
        // has said so with a `SETATTR` already, unless it was told to write directly.
        let is_direct = !self.options.cache.holds_data();
        let caller = if is_direct { request.caller() } else { request.caller_in_every_group() };
        let unprivileged = (fuse_flags & WRITE_KILL_PRIV != 0).then_some(caller);
        let count = self.overlay.write_with(request.node(), unprivileged.as_ref(), |file| {
            sys::write(file, &data.0, offset)
        })?;
        if let Some(data_only) = sync_after_write(flags, is_direct) {
            self.overlay.sync(request.node(), data_only)?;
        }
        Ok(written(count))
    }

    pub(super) fn copy_range(&self, request: &mut Request<'_>) -> Result<Reply> {
        let copy: CopyFileRangeIn = request.take()?;
        let (from, to) = (request.node(), NodeId(copy.nodeid_out));
        let length = copy.len.min(LONGEST_COPY) as usize;
        self.overlay.copy_range((from, copy.offset_in), (to, copy.offset_out), length).map(written)
    }

    pub(super) fn seek(&self, request: &mut Request<'_>) -> Result<Reply> {
        let LseekIn { offset, whence, .. } = request.take()?;
        let (offset, what) = seek_target(offset as i64, whence)?;
        let found = self.overlay.seek(request.node(), offset, what);
        // A guest cannot be made to send what was written to a mapping, which may lie in any hole.
        // After this answer it takes the whole of each file for data.
        let is_in_doubt = self.options.cache.holds_data() && !self.overlay.is_read_only();
        match found {
            Err(error) if !is_in_doubt || !error.is(Errno::NXIO) => Err(error),
            Ok(offset) if !is_in_doubt => Ok(Reply::of(LseekOut { offset })),
            _ => Err(Errno::NOSYS.into()),
        }
    }
}

fn written(count: usize) -> Reply {
    Reply::of(WriteOut { size: count as u32, padding: 0 })
}
