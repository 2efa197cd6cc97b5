//! Copy-up: making the upper layer hold whatever is about to change.
//!
//! No step here changes what programs see, so a crash between any two leaves the same merged tree.

mod file;
mod hard_links;
mod kernel_index;
mod subtree;
mod xattr;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use plyfs_layer_index::Result;

pub(crate) use self::file::Need;
pub(crate) use self::xattr::copy_xattrs;
use crate::records::Recorder;
use crate::tree::Tree;
use crate::upper::Upper;

/// The means to change a tree, which only one with an upper layer has.
#[derive(Clone, Copy)]
pub(crate) struct Writer<'a> {
    pub(crate) tree: &'a Tree,
    pub(crate) upper: &'a Upper,
    pub(crate) recorder: &'a Recorder,
    copied: &'a Copied,
}

/// What has been copied up.
#[derive(Default)]
pub(crate) struct Copied {
    files: AtomicU64,
    bytes: AtomicU64,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(tree: &'a Tree, recorder: &'a Recorder, copied: &'a Copied) -> Result<Self> {
        Ok(Self { tree, upper: tree.upper()?, recorder, copied })
    }
}

impl Copied {
    pub(crate) fn files_and_bytes(&self) -> (u64, u64) {
        (self.files.load(Relaxed), self.bytes.load(Relaxed))
    }
}
