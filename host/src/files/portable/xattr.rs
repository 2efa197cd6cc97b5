//! Extended attributes through a portable handle. They need an open file, so only regular files and
//! directories have any.

use std::ffi::OsStr;

use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};

use super::{Handle, NO_XATTR};
use crate::FileKind;
use crate::files::{Access, Object};

impl Object<'_> {
    /// A file that may not be read shows none, so that it can still be looked up.
    pub(in crate::files) fn list_raw(self, buffer: &mut [u8]) -> Result<usize> {
        match self.readable() {
            Ok(None) | Err(Errno::ACCESS) => Ok(0),
            Ok(Some(file)) => fs::flistxattr(&file, buffer),
            Err(errno) => Err(errno),
        }
    }

    pub(in crate::files) fn get_raw(self, key: &OsStr, buffer: &mut [u8]) -> Result<usize> {
        fs::fgetxattr(&self.readable()?.ok_or(NO_XATTR)?, key, buffer)
    }

    pub fn set_xattr(self, key: &OsStr, value: &[u8], flags: XattrFlags) -> Result<()> {
        fs::fsetxattr(&self.readable()?.ok_or(Errno::PERM)?, key, value, flags)
    }

    pub(in crate::files) fn remove_raw(self, key: &OsStr) -> Result<()> {
        fs::fremovexattr(&self.readable()?.ok_or(NO_XATTR)?, key)
    }

    fn readable(self) -> Result<Option<Handle>> {
        let file = match self {
            Self::Open(file) => file.duplicate()?,
            Self::At(dir, name) => dir.open(name, Access::Inspect)?,
        };
        let can_open = matches!(file.known.kind, FileKind::File | FileKind::Directory);
        can_open.then(|| file.reopen(Access::Read)).transpose()
    }
}
