//! Extended attributes through a portable handle. They need an open file, so only regular files and
//! directories have any.

use std::ffi::OsStr;

use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};

use super::{Handle, NO_XATTR, sys};
use crate::FileKind;
use crate::files::{Access, Object};

const RESOURCE_FORK: &str = "com.apple.ResourceFork";

/// Whether macOS gives files this attribute by itself, after the program that touched them. No
/// program can copy it, so it is neither listed nor set.
pub(in crate::files) fn is_system_xattr(key: &OsStr) -> bool {
    sys::SYSTEM_XATTRS.iter().any(|name| key == *name)
}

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
        if is_system_xattr(key) {
            return Ok(());
        }
        // A fork is written as a file is, so the end of a longer one would stay.
        if key == RESOURCE_FORK && flags.is_empty() {
            self.remove_xattr(key)?;
        }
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
