//! The contents of files. The engine lends a descriptor, and the transport moves the bytes.

use plyfs_overlay::{Caller, NodeId, Result, work_for};
use rustix::io::Errno;

use super::{Client, Handlers};
use crate::protocol::{Payload, Reply, Request, Write};

/// The reply has 32 bits for the count, and a whole number of blocks can still be shared.
const LONGEST_COPY: u64 = 1 << 30;

const WRITE_CACHE: u32 = 1 << 0;
const WRITE_KILL_SUIDGID: u32 = 1 << 2;
const O_APPEND: u32 = 0o2000;
const O_DSYNC: u32 = 0o10_000;
const O_SYNC: u32 = 0o4_000_000;
/// Its number differs between machines.
#[cfg(target_os = "linux")]
const O_DIRECT: u32 = libc::O_DIRECT as u32;
#[cfg(not(target_os = "linux"))]
const O_DIRECT: u32 = if cfg!(target_arch = "aarch64") { 0o200_000 } else { 0o40_000 };

impl Handlers {
    pub(super) fn read(
        &self,
        id: NodeId,
        offset: u64,
        size: usize,
        flags: u32,
        payload: &mut dyn Payload,
    ) -> Result<Reply> {
        let length = self
            .overlay
            .read_with(id, offset, size, |file, at, part| payload.read(file, at, part))?;
        let range = offset..offset.saturating_add(size as u64);
        let must_repeat = length < size
            && flags & O_DIRECT == 0
            && self.overlay.may_change_unseen(id)
            && self.client.kernel_cache().is_some_and(|cache| cache.spoils_short_read(id, range));
        if must_repeat { Err(Errno::INTR.into()) } else { Ok(Reply::Read(length)) }
    }

    pub(super) fn write(
        &self,
        request: &Request,
        write: &Write,
        payload: &mut dyn Payload,
    ) -> Result<Reply> {
        let (id, &Write { mut offset, write_flags, flags, is_uncached }) = (request.node, write);
        if write_flags & WRITE_CACHE != 0 {
            // Pages of the cache must arrive whatever becomes of the process that sent them.
            work_for(None);
        } else if flags & O_APPEND != 0 {
            offset = self.overlay.true_end(id, offset)?;
        }
        let unprivileged = (write_flags & WRITE_KILL_SUIDGID != 0).then(|| self.writer(request));
        let range = offset..offset.saturating_add(payload.data().map_or(0, <[u8]>::len) as u64);
        let _under_way = is_uncached.then(|| self.uncached_writes.begin(id, range.clone()));
        // Before a write through its cache, the client does this itself.
        if is_uncached && self.overlay.has_capability(id)? {
            self.overlay.remove_xattr(id, "security.capability".as_ref())?;
        }
        let count = self.overlay.write_with(id, unprivileged.as_ref(), |file| {
            match payload.data().filter(|_| write_flags & WRITE_CACHE != 0) {
                Some(pages) => self.uncached_writes.write_around((id, file), offset, pages),
                None => payload.write(file, offset),
            }
        })?;
        if let Some(cache) = self.client.kernel_cache().filter(|_| is_uncached)
            && self.overlay.may_be_cached(id)
        {
            cache.drop_pages(id, range)?;
        }
        // The client sends an `FSYNC` after a write through its cache, but not after a direct one.
        if flags & O_DSYNC != 0
            && (flags & O_DIRECT != 0 || is_uncached || !self.client.caches_data())
        {
            self.overlay.sync(id, flags & O_SYNC == 0)?;
        }
        Ok(Reply::Written(count as u32))
    }

    /// Only a guest knows its caller's further groups. Where they cost a file its setgid bit, it has
    /// said so with a `SETATTR` already, unless it was told to write directly.
    fn writer(&self, request: &Request) -> Caller {
        match self.client {
            Client::Guest { .. } if self.client.caches_data() => Caller::new(0, request.caller.gid),
            _ => request.caller,
        }
    }

    pub(super) fn copy_range(
        &self,
        from: (NodeId, u64),
        to: (NodeId, u64),
        length: u64,
    ) -> Result<Reply> {
        let count = self.overlay.copy_range(from, to, length.min(LONGEST_COPY) as usize)?;
        Ok(Reply::Written(count as u32))
    }
}
