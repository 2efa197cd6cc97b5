//! The reply to a `READ`: from a buffer or, with one copy less, from a mapping of the file.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use fuser::{Errno, OpenFlags, ReplyData};
use parking_lot::Mutex;
use rustix::io::{pread, retry_on_intr};

use super::reply::Answer;
use crate::protocol::{Payload, Reply};
use crate::sys::Mapping;

/// A read of this size is mostly the kernel's read-ahead.
pub(super) const LARGE_READ: usize = 256 << 10;

/// Only ever tried, because the reply thread may be starved while it gives one back.
static BUFFERS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

pub(super) struct Reading(ReplyData, Data);

enum Data {
    ToMap,
    Mapped(Mapping),
    Copied(Vec<u8>),
}

impl Reading {
    pub(super) fn new(reply: ReplyData, size: usize, flags: OpenFlags) -> Self {
        let may_map = size >= LARGE_READ && Mapping::suits(flags.0);
        Self(reply, if may_map { Data::ToMap } else { spare_buffer() })
    }
}

fn spare_buffer() -> Data {
    Data::Copied(BUFFERS.try_lock().and_then(|mut spare| spare.pop()).unwrap_or_default())
}

impl Payload for Reading {
    fn read(&mut self, file: BorrowedFd<'_>, offset: u64, part: Range<usize>) -> io::Result<usize> {
        if let Data::ToMap = self.1 {
            self.1 = Mapping::of(file, offset, part.len()).map_or_else(spare_buffer, Data::Mapped);
        }
        let Data::Copied(buffer) = &mut self.1 else { return Ok(part.len()) };
        buffer.resize(buffer.len().max(part.end), 0);
        Ok(retry_on_intr(|| pread(file, &mut buffer[part.clone()], offset))?)
    }
}

impl Answer for Reading {
    fn send(self, outcome: Result<Reply, Errno>) {
        let Self(reply, data) = self;
        match (outcome, &data) {
            (Err(errno), _) => reply.error(errno),
            (Ok(Reply::Bytes(bytes)), _) => reply.data(&bytes.0),
            (_, Data::Mapped(mapping)) => mapping.send(reply),
            (Ok(Reply::Read(length)), Data::Copied(buffer)) => reply.data(&buffer[..length]),
            _ => reply.data(&[]),
        }
        if let Data::Copied(buffer) = data
            && let Some(mut spare) = BUFFERS.try_lock()
        {
            spare.push(buffer);
        }
    }
}
