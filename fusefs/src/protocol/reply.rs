//! What a client is told.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;
use std::{fmt, io};

use plyfs_overlay::{DirEntry, Metadata, NodeId, Space};

use super::Bytes;

#[derive(Debug)]
pub enum Reply {
    Done,
    Entry(Entry),
    /// There is no such name, and the client may remember that for so long.
    Absent(Duration),
    /// With the `FOPEN_` flags.
    Created(Entry, u32),
    Opened(u32),
    Attributes(Entry),
    Bytes(Bytes),
    /// The room that an extended attribute, or their list, needs.
    Size(u32),
    /// So many bytes are in the [`Payload`].
    Read(usize),
    /// The entries are in the [`Payload`], unless there are no more.
    Listed {
        is_at_end: bool,
    },
    Written(u32),
    Offset(u64),
    Space(Space),
}

/// A node, and how long the client may keep its name and its attributes.
pub struct Entry {
    pub id: NodeId,
    pub generation: u64,
    pub metadata: Metadata,
    pub name_ttl: Duration,
    pub attr_ttl: Duration,
}

impl fmt::Debug for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Metadata { kind, permissions, size, .. } = self.metadata;
        write!(formatter, "node {}, {kind:?}, mode {permissions:o}, {size} bytes", self.id.0)
    }
}

/// The bulk of a request or a reply. The transport moves it itself, so that nothing copies it twice.
pub trait Payload {
    /// Fills as much of `part` of the reply as `file` has from `offset` on.
    fn read(
        &mut self,
        _file: BorrowedFd<'_>,
        _offset: u64,
        _part: Range<usize>,
    ) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Writes the request's data to `file`.
    fn write(&mut self, _file: BorrowedFd<'_>, _offset: u64) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The request's data, if it is in one piece.
    fn data(&self) -> Option<&[u8]> {
        None
    }

    /// Adds a name to the reply, with its node if the client can take that.
    fn list(&mut self, _entry: &DirEntry<'_>, _node: Option<Entry>) -> Listed {
        Listed::NoRoom
    }
}

/// What a listing took of an entry.
pub enum Listed {
    NoRoom,
    Name,
    NameAndNode,
    /// The name, in a way that makes the client send a `FORGET` for its inode number.
    NameAndForget,
}
