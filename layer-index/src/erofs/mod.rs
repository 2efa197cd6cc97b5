//! EROFS images: the part of the format that plyfs writes. Not a stable interface.
//!
//! Blocks have 4 KiB, nothing is compressed, and each file's data lies in one piece, either in the
//! image itself or on one of its devices. Holes are holes in that file.

mod directory;
mod format;
mod reader;
mod tree;
mod writer;

pub use format::BLOCK_SIZE;
pub(crate) use reader::Span;
pub use reader::{Image, Record};
pub use tree::{Blob, Body, Extent, Inode, InodeId, Tree};
pub use writer::{MOST_BLOBS, can_hold_xattr, write};
