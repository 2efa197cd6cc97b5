//! EROFS images: the part of the format that plyfs writes. Not a stable interface.
//!
//! Blocks have 4 KiB, nothing is compressed, and each file's data lies in one piece, either in the
//! image itself or on one of its devices. Holes are holes in that file. A damaged image gives
//! an error, and never a panic.
#![expect(missing_docs, reason = "those without have the names that the format gives them")]

mod directory;
mod format;
mod patch;
mod reader;
mod tree;
mod writer;

pub use format::BLOCK_SIZE;
pub use patch::Touch;
pub use reader::{Image, Record, Span};
pub use tree::{Blob, Body, Extent, Inode, InodeId, Tree};
pub use writer::{MOST_BLOBS, can_hold_xattr, write};
