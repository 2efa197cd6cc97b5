//! The marker that ties an upper layer to its records, and to the folder that it was made over.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plyfs_host::{Handle, Object};
use plyfs_layer_index::{Error, Namespace, Result, Timestamp};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::sys;
use crate::sys::random;

const MARKER: &str = "plyfs.bases";
pub(super) const VERSION: &str = "1";
/// A longer path is left out. It would take the room that the root has for attributes.
const LONGEST_PATH: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Binding {
    pub(super) id: u64,
    pub(crate) crosses_mounts: bool,
    pub(crate) path: PathBuf,
    ino: u64,
    /// Zero if its filesystem does not say.
    birth: Timestamp,
}

impl Binding {
    pub(crate) fn to(lower: &Handle, path: &Path, crosses_mounts: bool) -> Result<Self> {
        let (ino, birth) = (lower.metadata()?.ino, sys::birth(Object::Open(lower))?);
        let (path, birth) = (path.into(), birth.unwrap_or_default());
        Ok(Self { id: random(), crosses_mounts, path, ino, birth })
    }

    /// A folder stays the same when it is moved, and when its device gets another number.
    pub(crate) fn has_folder_of(&self, other: &Self) -> bool {
        self.ino == other.ino && (self.birth == other.birth || self.path == other.path)
    }

    pub(crate) fn read(root: &Handle) -> Result<Option<Self>> {
        let (root, ours) = (Object::Open(root), keys());
        let Some(key) = root.xattr_names()?.into_iter().find(|key| ours.contains(key)) else {
            return Ok(None);
        };
        let value = root.xattr(&key)?.unwrap_or_default();
        let mut fields = value.splitn(7, |&byte| byte == b' ');
        require_version(fields.next().unwrap_or_default())?;
        Ok(Self::parse(fields))
    }

    fn parse<'a>(mut fields: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let mut next = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
        let (id, crosses_mounts, ino) = (next()?, next()? != 0, next()?);
        let birth = Timestamp { seconds: next()? as i64, nanoseconds: next()? as u32 };
        let path = OsStr::from_bytes(fields.next()?).into();
        Some(Self { id, crosses_mounts, path, ino, birth })
    }

    pub(super) fn write(&self, root: &Handle, namespace: Namespace) -> Result<()> {
        let Self { id, ino, birth: Timestamp { seconds, nanoseconds }, .. } = self;
        let crosses = u8::from(self.crosses_mounts);
        let head = format!("{VERSION} {id:x} {crosses} {ino:x} {seconds:x} {nanoseconds:x} ");
        let path = Some(self.path.as_os_str().as_bytes()).filter(|it| it.len() <= LONGEST_PATH);
        let (root, own) = (Object::Open(root), namespace.key(MARKER));
        for key in root.xattr_names()?.iter().filter(|key| **key != own && keys().contains(key)) {
            root.remove_xattr(key)?;
        }
        let value = [head.as_bytes(), path.unwrap_or_default()].concat();
        Ok(root.set_xattr(&own, &value, XattrFlags::empty())?)
    }
}

fn keys() -> [std::ffi::OsString; 2] {
    [Namespace::User, Namespace::Trusted].map(|namespace| namespace.key(MARKER))
}

pub(super) fn require_version(version: &[u8]) -> Result<()> {
    if version == VERSION.as_bytes() {
        return Ok(());
    }
    let version = version.escape_ascii();
    let why = format!("the upper layer's records are in version {version}; use a newer plyfs");
    Err(Error::because(Errno::NOTSUP, why))
}
