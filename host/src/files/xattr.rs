//! Extended attributes of any type of file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use rustix::io::{Errno, Result};

use super::Handle;
use super::platform::NO_XATTR;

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
        let listed = read_whole(|buffer| self.list_raw(buffer));
        let listed = match listed {
            Err(Errno::NOTSUP) => Vec::new(),
            other => other?,
        };
        let names = listed.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
    }

    pub fn xattr(self, key: &OsStr) -> Result<Option<Vec<u8>>> {
        match read_whole(|buffer| self.get_raw(key, buffer)) {
            Err(NO_XATTR) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Returns whether there was such an attribute.
    pub fn remove_xattr(self, key: &OsStr) -> Result<bool> {
        match self.remove_raw(key) {
            Err(NO_XATTR) => Ok(false),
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
