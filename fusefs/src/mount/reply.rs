//! Each reply in fuser's form.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use fuser::*;
use plyfs_overlay::{DirEntry, FileKind};
use rustix::io::{pwrite, retry_on_intr};

use super::convert::{attr, blank_attr};
use crate::protocol::{Entry, Listed, Payload, Reply};
use crate::sys;

/// The handle of every open file that is written past the cache. All others have 0.
pub(super) const UNCACHED: FileHandle = FileHandle(1);

/// One of fuser's means to reply.
pub(super) trait Answer: Payload + Send + 'static {
    fn send(self, outcome: Result<Reply, Errno>);
}

/// For those that have no payload. A reply of another shape than the request's is a failure.
macro_rules! answers {
    ($to:ident: $($type:ty { $($reply:pat => $send:expr,)* })*) => {$(
        impl Payload for $type {}

        impl Answer for $type {
            fn send(self, outcome: Result<Reply, Errno>) {
                let $to = self;
                match outcome {
                    $(Ok($reply) => $send,)*
                    other => $to.error(other.err().unwrap_or(Errno::EIO)),
                }
            }
        }
    )*};
}

answers! { to:
    ReplyAttr {
        Reply::Attributes(Entry { id, metadata, attr_ttl, .. }) =>
            to.attr(&attr_ttl, &attr(&metadata, sys::shown_ino(id, &metadata))),
    }
    ReplyCreate {
        Reply::Created(node, flags) => {
            let (attr, attr_ttl, generation) = parts(&node);
            let flags = FopenFlags::from_bits_retain(flags);
            let is_uncached = flags.contains(FopenFlags::FOPEN_DIRECT_IO);
            let handle = if is_uncached { UNCACHED } else { FileHandle(0) };
            to.created_with_ttls(&attr_ttl, &node.name_ttl, &attr, generation, handle, flags)
        },
    }
    ReplyData { Reply::Bytes(bytes) => to.data(&bytes.0), }
    ReplyEmpty { Reply::Done => to.ok(), }
    ReplyEntry {
        Reply::Entry(node) => {
            let (attr, attr_ttl, generation) = parts(&node);
            to.entry_with_ttls(&attr_ttl, &node.name_ttl, &attr, generation)
        },
        Reply::Absent(ttl) => to.entry(&ttl, &blank_attr(0, FileKind::File), Generation(0)),
    }
    ReplyIoctl {}
    ReplyLseek { Reply::Offset(offset) => to.offset(offset as i64), }
    ReplyOpen { Reply::Opened(flags) => to.opened(FileHandle(0), FopenFlags::from_bits_retain(flags)), }
    ReplyStatfs {
        Reply::Space(space) => to.statfs(
            space.blocks, space.blocks_free, space.blocks_available, space.inodes, space.inodes_free,
            space.block_size as u32, space.name_max as u32, space.fragment_size as u32,
        ),
    }
    ReplyStatx {}
    ReplyWrite { Reply::Written(count) => to.written(count), }
    ReplyXattr {
        Reply::Size(size) => to.size(size),
        Reply::Bytes(bytes) => to.data(&bytes.0),
    }
}

/// fuser has one field for the node id and the inode number. Where they differ, the attributes
/// expire at once, and the `getattr` that follows gives the number.
fn parts(node: &Entry) -> (FileAttr, Duration, Generation) {
    let ttl = if node.id.0 == node.metadata.ino { node.attr_ttl } else { Duration::ZERO };
    (attr(&node.metadata, node.id.0), ttl, Generation(node.generation))
}

/// For a `FORGET`, which has no reply.
impl Answer for () {
    fn send(self, _: Result<Reply, Errno>) {}
}

impl Payload for () {}

impl Payload for &[u8] {
    fn write(&mut self, file: BorrowedFd<'_>, offset: u64) -> io::Result<usize> {
        Ok(retry_on_intr(|| pwrite(file, self, offset))?)
    }

    fn data(&self) -> Option<&[u8]> {
        Some(self)
    }
}

impl Payload for ReplyDirectory {
    fn list(&mut self, entry: &DirEntry<'_>, _: Option<Entry>) -> Listed {
        let attr = blank_attr(entry.ino, entry.kind);
        let is_full = self.add(attr.ino, entry.position, attr.kind, entry.name);
        if is_full { Listed::NoRoom } else { Listed::Name }
    }
}

impl Payload for ReplyDirectoryPlus {
    fn list(&mut self, entry: &DirEntry<'_>, node: Option<Entry>) -> Listed {
        // The kernel lists an entry whose size is impossible, but forgets its node instead of using
        // it. That gives `d_ino` the inode number even where the node id is another.
        let unusable = || FileAttr { size: u64::MAX, ..blank_attr(entry.ino, entry.kind) };
        let is_dots = entry.name == "." || entry.name == "..";
        let ((attr, ttl, generation), listed) = match node.filter(|node| node.id.0 == entry.ino) {
            Some(node) => (parts(&node), Listed::NameAndNode),
            None if is_dots => ((unusable(), Duration::ZERO, Generation(0)), Listed::Name),
            None => ((unusable(), Duration::ZERO, Generation(0)), Listed::NameAndForget),
        };
        let is_full = self.add(attr.ino, entry.position, entry.name, &ttl, &attr, generation);
        if is_full { Listed::NoRoom } else { listed }
    }
}

impl Answer for ReplyDirectory {
    fn send(self, outcome: Result<Reply, Errno>) {
        match outcome {
            Ok(_) => self.ok(),
            Err(errno) => self.error(errno),
        }
    }
}

impl Answer for ReplyDirectoryPlus {
    fn send(self, outcome: Result<Reply, Errno>) {
        match outcome {
            Ok(_) => self.ok(),
            Err(errno) => self.error(errno),
        }
    }
}
