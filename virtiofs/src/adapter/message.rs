//! Taking a request apart, and putting a reply together.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use fuse_backend_rs::abi::fuse_abi::InHeader;
use plyfs_overlay::protocol::Kind;
use plyfs_overlay::{Caller, Error, NodeId, Result};
use rustix::io::Errno;
use vm_memory::ByteValued;

use crate::buffers::Buffers;

/// The most data in one request or reply.
pub(super) const LARGEST_DATA: usize = 1 << 20;
/// `PATH_MAX`, for a symlink's target.
const LONGEST_TEXT: usize = 4096;

macro_rules! opcodes {
    ($($name:ident $number:literal $kind:ident,)*) => {
        pub(super) mod op {
            $(pub(crate) const $name: u32 = $number;)*
        }

        pub(super) fn kind_of(opcode: u32) -> Kind {
            match opcode {
                $(op::$name => Kind::$kind,)*
                _ => Kind::Other,
            }
        }
    };
}

opcodes! {
    LOOKUP 1 Lookup, FORGET 2 Forget, GETATTR 3 GetAttr, SETATTR 4 SetAttr, READLINK 5 ReadLink,
    SYMLINK 6 Symlink, MKNOD 8 Mknod, MKDIR 9 Mkdir, UNLINK 10 Unlink, RMDIR 11 Rmdir,
    RENAME 12 Rename, LINK 13 Link, OPEN 14 Open, READ 15 Read, WRITE 16 Write, STATFS 17 StatFs,
    RELEASE 18 Release, FSYNC 20 Fsync, SETXATTR 21 SetXattr, GETXATTR 22 GetXattr,
    LISTXATTR 23 ListXattr, REMOVEXATTR 24 RemoveXattr, FLUSH 25 Flush, INIT 26 Init,
    OPENDIR 27 OpenDir, RELEASEDIR 29 Release, FSYNCDIR 30 FsyncDir, CREATE 35 Create,
    INTERRUPT 36 Other, DESTROY 38 Destroy, IOCTL 39 Ioctl, BATCH_FORGET 42 Forget,
    FALLOCATE 43 Fallocate, READDIRPLUS 44 ReadDirPlus, RENAME2 45 Rename, LSEEK 46 Lseek,
    COPY_FILE_RANGE 47 CopyFileRange, SYNCFS 50 SyncFs, TMPFILE 51 TmpFile, STATX 52 Statx,
}

/// Whether a request takes less time than handing it to another thread would.
pub(crate) fn is_quick(opcode: u32) -> bool {
    use Kind::{Forget, GetAttr, GetXattr, Lookup, Open, ReadLink, Release};
    matches!(kind_of(opcode), Forget | GetAttr | GetXattr | Lookup | Open | ReadLink | Release)
}

pub(super) struct Request<'a> {
    pub(super) header: InHeader,
    /// What has not been taken yet.
    rest: Buffers<'a>,
    /// Where the reply goes, after its header.
    pub(super) room: &'a Buffers<'a>,
}

impl<'a> Request<'a> {
    pub(super) fn new(header: InHeader, all: &Buffers<'a>, room: &'a Buffers<'a>) -> Result<Self> {
        const HEADER: usize = size_of::<InHeader>();
        let length = header.len as usize;
        if !(HEADER..=all.len().min(LARGEST_DATA + LONGEST_TEXT)).contains(&length) {
            return Err(malformed());
        }
        Ok(Self { header, rest: all.range(HEADER, length - HEADER), room })
    }

    pub(super) fn node(&self) -> NodeId {
        NodeId(self.header.nodeid)
    }

    /// Without the process id, which means nothing on the host.
    pub(super) fn caller(&self) -> Caller {
        Caller::new(self.header.uid, self.header.gid)
    }

    /// For where the guest has judged its caller's groups itself.
    pub(super) fn caller_in_every_group(&self) -> Caller {
        Caller::new(0, self.header.gid)
    }

    pub(super) fn data(&mut self, length: usize) -> Result<Buffers<'a>> {
        let data = self.rest.range(0, length);
        self.rest = self.rest.range(length, usize::MAX);
        if data.len() == length { Ok(data) } else { Err(malformed()) }
    }

    pub(super) fn take<T: ByteValued + Default>(&mut self) -> Result<T> {
        self.data(size_of::<T>())?.first().ok_or_else(malformed)
    }

    pub(super) fn bytes(&mut self, length: usize) -> Result<Vec<u8>> {
        let data = self.data(length)?;
        let mut bytes = vec![0; length];
        data.copy_to(&mut bytes);
        Ok(bytes)
    }

    /// The bytes up to a NUL. The engine checks whether they are a name.
    pub(super) fn text(&mut self) -> Result<OsString> {
        let mut text = vec![0; self.rest.len().min(LONGEST_TEXT)];
        self.rest.copy_to(&mut text);
        text.truncate(text.iter().position(|&byte| byte == 0).ok_or_else(malformed)?);
        self.data(text.len() + 1)?;
        Ok(OsString::from_vec(text))
    }

    /// Called before a change whose reply must arrive, such as one that hands out a node.
    pub(super) fn require_room(&self, length: usize) -> Result<()> {
        match length <= self.room.len().min(LARGEST_DATA) {
            true => Ok(()),
            false => Err(no_room()),
        }
    }
}

pub(super) enum Reply {
    Bytes(Vec<u8>),
    /// So many bytes are in guest memory already.
    InPlace(usize),
}

impl Reply {
    pub(super) const EMPTY: Self = Self::Bytes(Vec::new());

    pub(super) fn of(value: impl ByteValued) -> Self {
        Self::Bytes(value.as_slice().into())
    }
}

fn malformed() -> Error {
    Error::because(Errno::INVAL, "the request is malformed")
}

pub(super) fn no_room() -> Error {
    Error::because(Errno::INVAL, "the request leaves no room for its reply, or asks for too much")
}
