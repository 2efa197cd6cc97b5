//! What a lower entry was like when the view took it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use plyfs_host::{Handle, Object};
use plyfs_layer_index::markers::Markers;
use plyfs_layer_index::{Entry, FileKind, Index, Metadata, Result, Rules, Timestamp};
use rustix::io::Errno;

use crate::options::is_real_root;
use crate::sys::OVERFLOW_ID;

/// What an upper entry was made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Base {
    Absent,
    Was(Stamp),
    /// The lower entry changed while the view may have shown it as it was before.
    Overtaken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) ino: u64,
    /// With the type.
    pub(crate) mode: u32,
    pub(crate) nlink: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) size: u64,
    pub(crate) mtime: Timestamp,
    pub(crate) ctime: Timestamp,
    /// A hash, for a directory. A file's `ctime` tells of its attributes.
    pub(crate) xattrs: u64,
}

impl Stamp {
    pub(crate) fn of(index: &Index, entry: &Entry, metadata: &Metadata) -> Result<Self> {
        let keys = if metadata.is_dir() { index.xattr_names(entry)? } else { Vec::new() };
        Self::with_xattrs(metadata, index.rules(), keys, |key| index.xattr(entry, key))
    }

    pub(crate) fn of_folder(dir: &Handle, rules: &Rules) -> Result<Self> {
        let (object, mut metadata) = (Object::Open(dir), dir.metadata()?);
        Markers::read(object, &mut metadata, rules)?;
        Self::with_xattrs(&metadata, rules, object.xattr_names()?, |key| Ok(object.xattr(key)?))
    }

    fn with_xattrs(
        metadata: &Metadata,
        rules: &Rules,
        keys: Vec<std::ffi::OsString>,
        value: impl Fn(&OsStr) -> Result<Option<Vec<u8>>>,
    ) -> Result<Self> {
        let mut xattrs = 0_u64;
        for key in keys.iter().filter(|key| !belongs_to_place(key)) {
            let Some(name) = rules.shown_name(key) else { continue };
            let value = match value(key) {
                Err(error) if error.is(Errno::ACCESS) => None,
                other => other?,
            };
            let bytes = [name.as_bytes(), b"\0", &value.unwrap_or_default()].concat();
            xattrs = xattrs.wrapping_add(hash(&bytes));
        }
        let Metadata { ino, nlink, uid, gid, size, mtime, ctime, .. } = *metadata;
        let mode = metadata.kind.mode_bits() | metadata.permissions;
        Ok(Self { ino, mode, nlink, uid, gid, size, mtime, ctime, xattrs })
    }

    pub(crate) fn is_dir(&self) -> bool {
        FileKind::from_mode(self.mode) == Some(FileKind::Directory)
    }

    pub(crate) fn has_attributes_of(&self, other: &Self) -> bool {
        (self.mode, self.xattrs) == (other.mode, other.xattrs)
            && is_same_id(self.uid, other.uid)
            && is_same_id(self.gid, other.gid)
    }

    /// Whether `now` is the same entry, unchanged but for its links or, as a directory, its entries.
    pub(crate) fn still_is(&self, now: &Self) -> bool {
        if self.ino != now.ino {
            return false;
        }
        let same_data = (self.size, self.mtime) == (now.size, now.mtime);
        match self.is_dir() {
            true => self.has_attributes_of(now),
            false if self.ctime == now.ctime => same_data && self.mode & 0o777 == now.mode & 0o777,
            false => same_data && self.nlink != now.nlink && self.has_attributes_of(now),
        }
    }
}

/// Whether an entry has changed after `time`, other than by getting a further name.
pub(crate) fn has_changed(metadata: &Metadata, time: Timestamp) -> bool {
    metadata.ctime > time && (!metadata.is_hard_linked() || metadata.mtime > time)
}

/// Whether `id` may stand for any, since it was seen in a user namespace.
pub(crate) fn is_unknown_id(id: u32) -> bool {
    id == OVERFLOW_ID && !is_real_root()
}

pub(crate) fn is_same_id(a: u32, b: u32) -> bool {
    a == b || is_unknown_id(a) || is_unknown_id(b)
}

/// Whether the system gives each file this attribute, by where it is.
pub(crate) fn belongs_to_place(key: &OsStr) -> bool {
    key == "security.selinux" || key == "system.nfs4_acl"
}

/// FNV-1a, which is the same in every release.
pub(super) fn hash(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}
