//! Extended attributes of any type of file.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};

use super::{Access, Handle, sys};

/// Linux's limit on a value, and on a file's list of names.
const LARGEST: usize = 65_536;

/// A file that is open, or named in an open directory.
#[derive(Clone, Copy)]
pub enum Object<'a> {
    Open(&'a Handle),
    At(&'a Handle, &'a OsStr),
}

impl Object<'_> {
    /// A filesystem without extended attributes has no names.
    pub fn xattr_names(self) -> Result<Vec<OsString>> {
        let listed = read_whole(|buffer| match self {
            Self::Open(file) if file.access() > Access::Inspect => fs::flistxattr(file, buffer),
            Self::Open(file) => fs::listxattr(file.path(), buffer),
            Self::At(dir, name) => sys::list_xattrs_at(dir.as_fd(), name, buffer),
        });
        let listed = match listed {
            Err(Errno::NOTSUP) => Vec::new(),
            other => other?,
        };
        let names = listed.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
    }

    pub fn xattr(self, key: &OsStr) -> Result<Option<Vec<u8>>> {
        let value = read_whole(|buffer| match self {
            Self::Open(file) if file.access() > Access::Inspect => fs::fgetxattr(file, key, buffer),
            Self::Open(file) => fs::getxattr(file.path(), key, buffer),
            Self::At(dir, name) => fs::lgetxattr(dir.path().join(name), key, buffer),
        });
        match value {
            Err(sys::NO_XATTR) => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn set_xattr(self, key: &OsStr, value: &[u8], flags: XattrFlags) -> Result<()> {
        match self {
            Self::Open(file) if file.access() > Access::Inspect => {
                fs::fsetxattr(file, key, value, flags)
            }
            Self::Open(file) => fs::setxattr(file.path(), key, value, flags),
            Self::At(dir, name) => fs::lsetxattr(dir.path().join(name), key, value, flags),
        }
    }

    /// Returns whether there was such an attribute.
    pub fn remove_xattr(self, key: &OsStr) -> Result<bool> {
        let removed = match self {
            Self::Open(file) if file.access() > Access::Inspect => fs::fremovexattr(file, key),
            Self::Open(file) => fs::removexattr(file.path(), key),
            Self::At(dir, name) => fs::lremovexattr(dir.path().join(name), key),
        };
        match removed {
            Err(sys::NO_XATTR) => Ok(false),
            other => other.map(|()| true),
        }
    }
}

/// Nearly everything fits the small buffer; the large one needs no second guess at the size.
fn read_whole(read: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let mut small = [0; 256];
    match read(&mut small) {
        Ok(length) => Ok(small[..length].to_vec()),
        Err(Errno::RANGE) => {
            let mut large = vec![0; LARGEST];
            let length = read(&mut large)?;
            large.truncate(length);
            Ok(large)
        }
        Err(errno) => Err(errno),
    }
}
