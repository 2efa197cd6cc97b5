//! Answering `READ`: from a buffer or, with one copy less, from a mapping of the file.

use fuser::{INodeNo, OpenFlags, ReplyData, Request};
use parking_lot::Mutex;
use plyfs_overlay::protocol::{Intent, Kind};
use plyfs_overlay::{NodeId, Overlay, Result};

use super::adapter::Adapter;
use super::convert::node;
use crate::sys::Mapping;

/// A read of this size is mostly the kernel's read-ahead.
const LARGE: usize = 256 << 10;

/// Only ever tried, because the reply thread may be starved while it gives one back.
static BUFFERS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

enum Data {
    Mapped(Mapping),
    /// With how much of it is filled.
    Copied(Vec<u8>, usize),
}

impl Adapter {
    pub(crate) fn serve_read(
        &self,
        request: &Request,
        ino: INodeNo,
        (offset, size): (u64, usize),
        flags: OpenFlags,
        reply: ReplyData,
    ) {
        let work = |overlay: &Overlay| {
            let _held = self.admit(request, ino, Intent::Use)?;
            let mapped = match size >= LARGE && Mapping::suits(flags.0) {
                true => map(overlay, node(ino), offset, size)?,
                false => None,
            };
            let data = mapped.map_or_else(|| copy(overlay, node(ino), offset, size), Ok)?;
            let must_repeat = matches!(data, Data::Copied(_, length) if length < size)
                && Mapping::suits(flags.0)
                && overlay.may_change_unseen(node(ino))
                && self
                    .invalidations
                    .spoils_short_read(node(ino), offset..offset.saturating_add(size as u64));
            if must_repeat { Err(rustix::io::Errno::INTR.into()) } else { Ok(data) }
        };
        // Read-ahead is faster beside its caller than in turns with it.
        let waiter = if size < LARGE { request.pid() } else { 0 };
        self.serve_for(waiter, Kind::Read, work, move |outcome| match outcome {
            Ok(Data::Mapped(mapping)) => mapping.send(reply),
            Ok(Data::Copied(buffer, length)) => {
                reply.data(&buffer[..length]);
                if let Some(mut spare) = BUFFERS.try_lock() {
                    spare.push(buffer);
                }
            }
            Err(errno) => reply.error(errno),
        });
    }
}

fn map(overlay: &Overlay, id: NodeId, offset: u64, size: usize) -> Result<Option<Data>> {
    let mut mapping = None;
    overlay.read_with(id, offset, size, |file, at, all| {
        mapping = Mapping::of(file, at, all.len());
        Ok(all.len())
    })?;
    Ok(mapping.map(Data::Mapped))
}

fn copy(overlay: &Overlay, id: NodeId, offset: u64, size: usize) -> Result<Data> {
    let mut buffer = BUFFERS.try_lock().and_then(|mut spare| spare.pop()).unwrap_or_default();
    buffer.resize(buffer.len().max(size), 0);
    let length = overlay.read(id, offset, &mut buffer[..size])?;
    Ok(Data::Copied(buffer, length))
}
