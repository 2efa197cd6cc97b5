//! An open file or directory. Names are resolved one at a time and symlinks are never followed, so
//! nothing reached from a handle lies outside it.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use rustix::fs::RenameFlags;
use rustix::io::{Errno, Result};

use super::Handle;
use crate::{Device, FileKind, Metadata};

/// Starts a name that a portable handle has escaped, in which each byte but `a-z0-9._-` is `%` and
/// two hexadecimal digits.
pub const ESCAPED: &[u8] = b".plyfs=";

/// What a handle allows. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Attributes only. Safe on any type of file: it opens no device and waits for no pipe.
    Inspect,
    Read,
    Write,
}

/// A name in an open directory.
pub type At<'a> = (&'a Handle, &'a OsStr);

/// What a listing says of a file.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub filesystem: Device,
    pub ino: u64,
    pub kind: FileKind,
}

/// By name. Some filesystems list no types.
pub type Identities = HashMap<OsString, Option<Identity>>;

impl From<Metadata> for Identity {
    fn from(Metadata { filesystem, ino, kind, .. }: Metadata) -> Self {
        Self { filesystem, ino, kind }
    }
}

/// Whether a listing may move the offset of a directory's descriptor. Only one listing ever may.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offset {
    Own,
    Shared,
}

/// What a rename does about the new name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rename {
    Replace,
    NoReplace,
    Exchange,
}

impl Rename {
    pub(super) fn flags(self) -> RenameFlags {
        match self {
            Self::Replace => RenameFlags::empty(),
            Self::NoReplace => RenameFlags::NOREPLACE,
            Self::Exchange => RenameFlags::EXCHANGE,
        }
    }
}

/// Whether `name` names an entry of a directory, rather than a path or the directory itself.
pub fn is_plain_name(name: &OsStr) -> bool {
    let name = name.as_bytes();
    !matches!(name, b"" | b"." | b"..") && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

impl Handle {
    /// Calls `visit` with each name in this directory.
    pub fn list(&self, mut visit: impl FnMut(&OsStr)) -> Result<()> {
        self.list_typed(Offset::Shared, |name, _| visit(name))
    }

    /// The names in this directory.
    pub fn names(&self) -> Result<Vec<OsString>> {
        let mut names = Vec::new();
        self.list(|name| names.push(name.to_owned()))?;
        Ok(names)
    }

    /// The target of a symlink, or of a regular file that stands in for one.
    pub fn link_target(&self) -> Result<OsString> {
        const LONGEST: usize = 4095;
        if self.metadata()?.kind != FileKind::File {
            return Ok(OsString::from_vec(self.read_link()?.into_bytes()));
        }
        let mut target = vec![0; LONGEST];
        let length = self.reopen(Access::Read)?.read_at(&mut target, 0)?;
        target.truncate(length);
        Ok(OsString::from_vec(target))
    }

    /// Fills `buffer` from `offset` on. It stays short only at the end of the file.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            let position = offset.checked_add(filled as u64).ok_or(Errno::INVAL)?;
            match rustix::io::pread(self, &mut buffer[filled..], position) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(Errno::INTR) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(filled)
    }
}
