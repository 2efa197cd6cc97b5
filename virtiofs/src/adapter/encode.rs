//! Each reply in the form of `<linux/fuse.h>`. File data goes straight to and from guest memory.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use plyfs_fusefs::protocol::{Entry, Listed, Payload, Reply};
use plyfs_overlay::{DirEntry, Metadata, Result};
use vm_memory::ByteValued;

use super::abi::*;
use super::message::Message;
use crate::sys;

impl Message<'_> {
    /// Returns the length of the reply.
    pub(super) fn encode(self, reply: Reply) -> Result<usize> {
        let opened = |open_flags| OpenOut { open_flags, ..OpenOut::default() };
        match reply {
            Reply::Done => Ok(0),
            Reply::Entry(node) => self.put(entry_out(&node).as_slice()),
            Reply::Absent(ttl) => self.put(absent(ttl).as_slice()),
            Reply::Created(node, flags) => {
                self.put(&[entry_out(&node).as_slice(), opened(flags).as_slice()].concat())
            }
            Reply::Opened(flags) => self.put(opened(flags).as_slice()),
            Reply::Attributes(node) => {
                let EntryOut { attr_valid, attr_valid_nsec, attr, .. } = entry_out(&node);
                self.put(AttrOut { attr_valid, attr_valid_nsec, dummy: 0, attr }.as_slice())
            }
            Reply::Bytes(bytes) => self.put(&bytes.0),
            Reply::Size(size) => self.put(GetxattrOut { size, padding: 0 }.as_slice()),
            Reply::Read(length) => Ok(length),
            Reply::Listed { .. } => self.put(&self.listing.0),
            Reply::Written(size) => self.put(WriteOut { size, padding: 0 }.as_slice()),
            Reply::Offset(offset) => self.put(LseekOut { offset }.as_slice()),
            Reply::Space(space) => {
                let space = Kstatfs {
                    blocks: space.blocks,
                    bfree: space.blocks_free,
                    bavail: space.blocks_available,
                    files: space.inodes,
                    ffree: space.inodes_free,
                    bsize: space.block_size as u32,
                    namelen: space.name_max as u32,
                    frsize: space.fragment_size as u32,
                    ..Kstatfs::default()
                };
                self.put(space.as_slice())
            }
        }
    }

    fn put(&self, bytes: &[u8]) -> Result<usize> {
        self.require_room(bytes.len()).inspect(|_| self.room.copy_from(bytes))
    }
}

impl Payload for Message<'_> {
    fn read(&mut self, file: BorrowedFd<'_>, offset: u64, part: Range<usize>) -> io::Result<usize> {
        sys::read(file, &self.room.range(part.start, part.len()).0, offset)
    }

    fn write(&mut self, file: BorrowedFd<'_>, offset: u64) -> io::Result<usize> {
        sys::write(file, &self.rest.0, offset)
    }

    fn list(&mut self, entry: &DirEntry<'_>, node: Option<Entry>) -> Listed {
        let (listing, room) = &mut self.listing;
        let length = size_of::<EntryOut>() + size_of::<Dirent>() + entry.name.len();
        let end = listing.len() + length.next_multiple_of(8);
        if end > *room {
            return Listed::NoRoom;
        }
        let (namelen, type_) = (entry.name.len() as u32, entry.kind.mode_bits() >> 12);
        listing.extend(node.as_ref().map(entry_out).unwrap_or_default().as_slice());
        listing.extend(Dirent { ino: entry.ino, off: entry.position, namelen, type_ }.as_slice());
        listing.extend(entry.name.as_bytes());
        listing.resize(end, 0);
        if node.is_some() { Listed::NameAndNode } else { Listed::Name }
    }
}

/// Node 0 says that a name is missing, in a way that the guest may cache.
fn absent(ttl: Duration) -> EntryOut {
    let (entry_valid, entry_valid_nsec) = (ttl.as_secs(), ttl.subsec_nanos());
    EntryOut { entry_valid, entry_valid_nsec, ..EntryOut::default() }
}

fn entry_out(node: &Entry) -> EntryOut {
    EntryOut {
        nodeid: node.id.0,
        generation: node.generation,
        attr_valid: node.attr_ttl.as_secs(),
        attr_valid_nsec: node.attr_ttl.subsec_nanos(),
        attr: attr(&node.metadata),
        ..absent(node.name_ttl)
    }
}

fn attr(metadata: &Metadata) -> Attr {
    Attr {
        ino: metadata.ino,
        size: metadata.size,
        blocks: metadata.blocks,
        atime: metadata.atime.seconds as u64,
        mtime: metadata.mtime.seconds as u64,
        ctime: metadata.ctime.seconds as u64,
        atimensec: metadata.atime.nanoseconds,
        mtimensec: metadata.mtime.nanoseconds,
        ctimensec: metadata.ctime.nanoseconds,
        mode: metadata.kind.mode_bits() | metadata.permissions,
        nlink: metadata.nlink,
        uid: metadata.uid,
        gid: metadata.gid,
        rdev: metadata.rdev.packed(),
        blksize: metadata.block_size,
        flags: 0,
    }
}
