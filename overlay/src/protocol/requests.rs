//! Counts of the requests that reached the server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

macro_rules! kinds {
    ($($kind:ident $name:literal)*) => {
        #[derive(Clone, Copy)]
        pub enum Kind { $($kind),* }
        const NAMES: &[&str] = &[$($name),*];
    };
}

kinds! {
    CopyFileRange "copy_file_range" Create "create" Destroy "destroy" Fallocate "fallocate"
    Flush "flush" Forget "forget" Fsync "fsync" FsyncDir "fsyncdir" GetAttr "getattr"
    GetXattr "getxattr" Init "init" Ioctl "ioctl" Link "link" ListXattr "listxattr"
    Lookup "lookup" Lseek "lseek" Mkdir "mkdir" Mknod "mknod" Open "open" OpenDir "opendir"
    Other "other" Read "read" ReadDir "readdir" ReadDirPlus "readdirplus"
    ReadLink "readlink" Release "release" RemoveXattr "removexattr" Rename "rename" Rmdir "rmdir"
    SetAttr "setattr" SetXattr "setxattr" StatFs "statfs" Statx "statx" Symlink "symlink"
    SyncFs "syncfs" TmpFile "tmpfile" Unlink "unlink" Write "write"
}

impl Kind {
    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }
}

/// A live view of a mount's request counts.
#[derive(Clone, Debug)]
pub struct Requests(Arc<[AtomicU64]>);

impl Default for Requests {
    fn default() -> Self {
        Self(NAMES.iter().map(|_| AtomicU64::new(0)).collect())
    }
}

impl Requests {
    #[doc(hidden)]
    pub fn count(&self, kind: Kind) {
        self.0[kind as usize].fetch_add(1, Relaxed);
    }

    /// The count of each kind of request that has come, by its FUSE name in lower case.
    pub fn snapshot(&self) -> BTreeMap<&'static str, u64> {
        let counts =
            NAMES.iter().zip(self.0.iter()).map(|(&name, count)| (name, count.load(Relaxed)));
        counts.filter(|&(_, count)| count > 0).collect()
    }
}
