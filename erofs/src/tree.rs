//! A tree of files in memory, without their data: what an image is written from.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::{Index, IndexMut};

use plyfs_host::{Device, FileKind, Timestamp};

/// Inodes that no directory leads to any more are left out of the image.
#[derive(Clone, Debug)]
pub struct Tree(Vec<Inode>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InodeId(pub(crate) usize);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inode {
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timestamp,
    pub xattrs: BTreeMap<OsString, Vec<u8>>,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    /// A directory has one name; any other inode may have several.
    Directory(BTreeMap<OsString, InodeId>),
    File(Extent),
    Symlink(OsString),
    Fifo,
    Socket,
    CharDevice(Device),
    BlockDevice(Device),
    /// In the tree of a patch, an inode that stays in the base, with all its attributes.
    InBase {
        number: u64,
        kind: FileKind,
    },
}

/// Where a file's data lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// 0 is the image itself, and 1 its first [`Blob`].
    pub device: u16,
    pub block: u32,
    pub size: u64,
}

/// A file that holds data for an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blob {
    /// Up to 64 letters and digits. The file is `TAG.erofs`.
    pub tag: String,
    pub blocks: u32,
}

impl Blob {
    pub fn file_name(&self) -> String {
        format!("{}.erofs", self.tag)
    }
}

impl Body {
    pub fn kind(&self) -> FileKind {
        match self {
            Self::Directory(_) => FileKind::Directory,
            Self::File(_) => FileKind::File,
            Self::Symlink(_) => FileKind::Symlink,
            Self::Fifo => FileKind::Fifo,
            Self::Socket => FileKind::Socket,
            Self::CharDevice(_) => FileKind::CharDevice,
            Self::BlockDevice(_) => FileKind::BlockDevice,
            Self::InBase { kind, .. } => *kind,
        }
    }
}

impl Inode {
    /// An inode of root's, from 1970.
    pub fn new(body: Body, permissions: u32) -> Self {
        let (mtime, xattrs) = Default::default();
        Self { permissions, uid: 0, gid: 0, mtime, xattrs, body }
    }
}

impl Tree {
    pub const ROOT: InodeId = InodeId(0);

    /// Adds an inode that has no name yet.
    pub fn add(&mut self, inode: Inode) -> InodeId {
        self.0.push(inode);
        InodeId(self.0.len() - 1)
    }

    /// The id that the next inode will get. Ids only grow.
    pub fn next_id(&self) -> InodeId {
        InodeId(self.0.len())
    }

    /// The entries of `id`, if it is a directory.
    pub fn entries(&self, id: InodeId) -> Option<&BTreeMap<OsString, InodeId>> {
        match &self[id].body {
            Body::Directory(entries) => Some(entries),
            _ => None,
        }
    }

    pub fn entries_mut(&mut self, id: InodeId) -> Option<&mut BTreeMap<OsString, InodeId>> {
        match &mut self[id].body {
            Body::Directory(entries) => Some(entries),
            _ => None,
        }
    }
}

impl Default for Tree {
    fn default() -> Self {
        Self(vec![Inode::new(Body::Directory(BTreeMap::new()), 0o755)])
    }
}

impl Index<InodeId> for Tree {
    type Output = Inode;

    fn index(&self, id: InodeId) -> &Inode {
        &self.0[id.0]
    }
}

impl IndexMut<InodeId> for Tree {
    fn index_mut(&mut self, id: InodeId) -> &mut Inode {
        &mut self.0[id.0]
    }
}
