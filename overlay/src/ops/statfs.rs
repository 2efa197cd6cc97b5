//! The size and use of the filesystem.

use plyfs_layer_index::Result;

use crate::overlay::Overlay;
use crate::tree::NAME_MAX;

/// The size and use of the filesystem that holds the topmost layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Space {
    /// The preferred size of a read or write.
    pub block_size: u64,
    /// The unit of the block counts.
    pub fragment_size: u64,
    /// All blocks.
    pub blocks: u64,
    /// Free blocks.
    pub blocks_free: u64,
    /// Free blocks that a plain user may take.
    pub blocks_available: u64,
    /// All inodes.
    pub inodes: u64,
    /// Free inodes.
    pub inodes_free: u64,
    /// The longest name, in bytes.
    pub name_max: u64,
}

impl Overlay {
    /// The answer to `statfs`.
    pub fn space(&self) -> Result<Space> {
        let space = match self.tree.upper().ok() {
            Some(upper) => rustix::fs::fstatvfs(&**upper.root())?,
            None => self.tree.index.with_top(|top| rustix::fs::fstatvfs(top))??,
        };
        Ok(Space {
            block_size: space.f_bsize,
            fragment_size: space.f_frsize,
            blocks: space.f_blocks,
            blocks_free: space.f_bfree,
            blocks_available: space.f_bavail,
            inodes: space.f_files,
            inodes_free: space.f_ffree,
            name_max: NAME_MAX as u64,
        })
    }
}
