//! Extended attributes of any type of file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use rustix::io::{Errno, Result};

use super::Handle;
use super::platform::{NO_XATTR, is_system_xattr};

/// The first is Linux's limit on a value, and on a file's list of names.
const ROOMS: [usize; 3] = [1 << 16, 1 << 22, 1 << 28];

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
        Ok(names
            .map(OsStr::from_bytes)
            .filter(|name| !is_system_xattr(name))
            .map(Into::into)
            .collect())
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

/// Nearly everything fits the small buffer. macOS has no limit on the size, and of a resource fork it
/// gives as much as fits without saying that there is more.
fn read_whole(read: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let mut small = [0; 256];
    match read(&mut small) {
        Ok(length) if length < small.len() => return Ok(small[..length].to_vec()),
        Ok(_) | Err(Errno::RANGE) => {}
        Err(errno) => return Err(errno),
    }
    for room in ROOMS {
        let mut large = vec![0; room];
        match read(&mut large) {
            Ok(length) if length < room => {
                large.truncate(length);
                return Ok(large);
            }
            Ok(_) | Err(Errno::RANGE) => {}
            Err(errno) => return Err(errno),
        }
    }
    Err(Errno::TOOBIG)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As getxattr(2) of macOS describes the reading of a resource fork.
    #[test]
    fn a_value_that_is_cut_short_silently_is_read_whole() {
        let fork = vec![7; 200_000];
        let read = |buffer: &mut [u8]| {
            let length = buffer.len().min(fork.len());
            buffer[..length].copy_from_slice(&fork[..length]);
            Ok(length)
        };
        assert_eq!(read_whole(read).unwrap(), fork);
    }
}
