//! What a client asks.

use std::ffi::OsString;
use std::fmt;

use plyfs_overlay::{AttributeChange, Caller, Device, NodeId};

/// What every request says.
#[derive(Clone, Copy)]
pub struct Request {
    pub kind: Kind,
    /// The client's number for it.
    pub id: u64,
    /// A guest's callers have no process id, which would mean nothing on the host.
    pub caller: Caller,
    /// The calling thread, as the client's kernel numbers it, or 0.
    pub thread: u32,
    /// The file that it is about, or the directory that has the name.
    pub node: NodeId,
}

macro_rules! operations {
    ($($opcodes:pat, $name:literal => $kind:ident $(($($tuple:tt)*))? $({$($fields:tt)*})?;)*) => {
        /// What a request asks for, with its arguments.
        #[derive(Debug)]
        pub enum Operation { $($kind $(($($tuple)*))? $({$($fields)*})?),* }

        /// An [`Operation`] without its arguments.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Kind { $($kind),* }

        pub(super) const NAMES: &[&str] = &[$($name),*];

        impl Operation {
            pub fn kind(&self) -> Kind {
                match self { $(Self::$kind { .. } => Kind::$kind),* }
            }
        }

        impl Kind {
            pub fn of_opcode(opcode: u32) -> Self {
                match opcode { $($opcodes => Self::$kind),* }
            }
        }
    };
}

operations! {
    1, "lookup" => Lookup(OsString);
    2 | 42, "forget" => Forget(Vec<(NodeId, u64)>);
    3, "getattr" => GetAttr;
    4, "setattr" => SetAttr { change: AttributeChange, is_open: bool, has_ctime: bool };
    5, "readlink" => ReadLink;
    6, "symlink" => Symlink { name: OsString, target: OsString };
    8, "mknod" => Mknod { name: OsString, mode: u32, umask: u32, rdev: Device };
    9, "mkdir" => Mkdir { name: OsString, mode: u32, umask: u32 };
    10, "unlink" => Unlink(OsString);
    11, "rmdir" => Rmdir(OsString);
    12 | 45, "rename" => Rename { name: OsString, to: NodeId, new_name: OsString, flags: u32 };
    13, "link" => Link { file: NodeId, name: OsString };
    14, "open" => Open { flags: u32 };
    15, "read" => Read { offset: u64, size: usize, flags: u32 };
    16, "write" => Write(Write);
    17, "statfs" => StatFs;
    18 | 29, "release" => Release;
    20, "fsync" => Fsync { data_only: bool };
    21, "setxattr" => SetXattr { name: OsString, value: Bytes, flags: u32 };
    22, "getxattr" => GetXattr { name: OsString, room: u32 };
    23, "listxattr" => ListXattr { room: u32 };
    24, "removexattr" => RemoveXattr(OsString);
    25, "flush" => Flush;
    26, "init" => Init;
    27, "opendir" => OpenDir { flags: u32 };
    28, "readdir" => ReadDir { position: u64 };
    30, "fsyncdir" => FsyncDir { data_only: bool };
    34, "access" => Access { mask: u32 };
    35, "create" => Create { name: OsString, mode: u32, umask: u32, flags: u32 };
    38, "destroy" => Destroy;
    39, "ioctl" => Ioctl;
    43, "fallocate" => Fallocate { offset: u64, length: u64, mode: u32 };
    44, "readdirplus" => ReadDirPlus { position: u64 };
    46, "lseek" => Lseek { offset: i64, whence: u32 };
    47, "copy_file_range" => CopyFileRange { offset: u64, to: (NodeId, u64), length: u64 };
    50, "syncfs" => SyncFs;
    51, "tmpfile" => TmpFile { mode: u32, umask: u32 };
    52, "statx" => Statx;
    _, "other" => Other;
}

impl Kind {
    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }

    /// Whether it may have to wait for a copy-up, or for a job that holds changes back.
    pub fn is_change(self) -> bool {
        use Kind::*;
        matches!(self, Create | Link | Mkdir | Mknod | Symlink | TmpFile | Rename | Rmdir | Unlink)
            || matches!(self, CopyFileRange | Fallocate | Write | SetAttr | SetXattr | RemoveXattr)
    }
}

/// The data itself is in the request's [`Payload`](super::Payload).
#[derive(Debug)]
pub struct Write {
    pub offset: u64,
    /// `FUSE_WRITE_CACHE` and `FUSE_WRITE_KILL_SUIDGID`.
    pub write_flags: u32,
    /// Those that the file was opened with.
    pub flags: u32,
    /// Whether `CREATE` has told the client to write past its cache, which others may be using.
    pub is_uncached: bool,
}

/// Contents, which the log does not show.
pub struct Bytes(pub Vec<u8>);

impl fmt::Debug for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.0.len())
    }
}
