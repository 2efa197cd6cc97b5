//! What a layer may hold. Each limit is far above any real image, and bounds memory or time.

use std::io;

use crate::error::refuse;

pub(crate) struct Limit {
    pub(crate) most: u64,
    what: &'static str,
}

pub(crate) const ENTRIES: Limit = Limit { most: 10_000_000, what: "entries in a layer" };
pub(crate) const DEPTH: Limit = Limit { most: 4096, what: "names in a path" };
pub(crate) const UNPACKED: Limit = Limit { most: 1 << 42, what: "bytes of file data in a layer" };
pub(crate) const NAMES: Limit =
    Limit { most: 1 << 30, what: "bytes of names, link targets and attributes in a layer" };
pub(crate) const HEADER: Limit = Limit { most: 4 << 20, what: "bytes of headers for one entry" };
pub(crate) const XATTR: Limit = Limit { most: 65_535, what: "bytes in one attribute" };
pub(crate) const XATTRS: Limit = Limit { most: 250_000, what: "bytes of attributes of one entry" };
pub(crate) const TRAILER: Limit = Limit { most: 64 << 20, what: "bytes after the end of a tar" };
pub(crate) const SPARSE_PIECES: Limit = Limit { most: 1 << 20, what: "pieces in a sparse file" };
pub(crate) const SYMLINKS: Limit = Limit { most: 255, what: "symlinks on the way to an entry" };

impl Limit {
    pub(super) fn check(&self, count: u64) -> io::Result<()> {
        match count <= self.most {
            true => Ok(()),
            false => Err(refuse(format_args!("plyfs takes at most {} {}", self.most, self.what))),
        }
    }
}
