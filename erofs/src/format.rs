//! The structures on disk. All numbers are little-endian.

use plyfs_host::FileKind;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(crate) const BLOCK_BITS: u8 = 12;
/// The unit in which data is placed.
pub const BLOCK_SIZE: u64 = 1 << BLOCK_BITS;
pub(crate) const BLOCK: usize = BLOCK_SIZE as usize;
pub(crate) const MAGIC: u32 = 0xE0F5_E1E2;
pub(crate) const SUPERBLOCK_AT: u64 = 1024;
/// An inode's number is its distance from the start of the metadata, in these units.
pub(crate) const SLOT: u64 = 32;

pub(crate) const FEATURE_MTIME: u32 = 0x2;
pub(crate) const FEATURE_CHUNKS: u32 = 0x4;
pub(crate) const FEATURE_DEVICES: u32 = 0x8;
/// Ours, so that no other reader takes a patch for an image.
pub(crate) const FEATURE_PATCH: u32 = 1 << 30;

// An inode's `format` is its layout above one bit that says that it has 64 bytes.
/// Whole blocks, from the one that `data` names.
pub(crate) const PLAIN: u16 = 1;
/// The same, but the last part of a block follows the inode.
pub(crate) const INLINE: u16 = 2 << 1 | 1;
/// A [`Chunk`] for each piece follows the inode, and `data` gives their size.
pub(crate) const CHUNKED: u16 = 4 << 1 | 1;
pub(crate) const CHUNK_BITS_MASK: u32 = 0x1f;
pub(crate) const CHUNKS_NAME_DEVICES: u32 = 0x20;

pub(crate) const XATTR_HEADER: usize = 12;
/// A name is stored without its prefix. The ACLs' prefixes are their whole names.
pub(crate) const XATTR_PREFIXES: [(u8, &str); 5] = [
    (1, "user."),
    (2, "system.posix_acl_access"),
    (3, "system.posix_acl_default"),
    (4, "trusted."),
    (6, "security."),
];

macro_rules! on_disk {
    ($(struct $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub(crate) struct $name { $(pub(crate) $field: $type,)* }
    )*};
}

on_disk! {
    struct Superblock {
        magic: U32,
        checksum: U32,
        optional_features: U32,
        block_bits: u8,
        extra_slots: u8,
        root: U16,
        inodes: U64,
        build_time: [u8; 12],
        blocks: U32,
        metadata_block: U32,
        shared_xattrs_block: U32,
        identity: [u8; 32],
        required_features: U32,
        compression: U16,
        devices: U16,
        device_table_slot: U16,
        reserved: [u8; 38],
    }

    struct DeviceSlot {
        tag: [u8; 64],
        blocks: U32,
        joined_at_block: U32,
        reserved: [u8; 56],
    }

    struct RawInode {
        format: U16,
        xattr_words: U16,
        mode: U16,
        unused: U16,
        size: U64,
        data: U32,
        serial: U32,
        uid: U32,
        gid: U32,
        seconds: U64,
        nanoseconds: U32,
        nlink: U32,
        reserved: [u8; 16],
    }

    struct XattrEntry {
        name_length: u8,
        prefix: u8,
        value_length: U16,
    }

    struct Chunk {
        unused: U16,
        device: U16,
        block: U32,
    }

    struct Dirent {
        inode: U64,
        name_at: U16,
        kind: u8,
        unused: u8,
    }
}

const _: () = assert!(size_of::<Superblock>() == 128 && size_of::<RawInode>() == 64);

impl RawInode {
    /// The first word stands for the whole header.
    pub(crate) fn xattr_bytes(&self) -> usize {
        match usize::from(self.xattr_words.get()) {
            0 => 0,
            words => XATTR_HEADER + (words - 1) * 4,
        }
    }
}

pub(crate) fn dirent_kind(kind: FileKind) -> u8 {
    match kind {
        FileKind::File => 1,
        FileKind::Directory => 2,
        FileKind::CharDevice => 3,
        FileKind::BlockDevice => 4,
        FileKind::Fifo => 5,
        FileKind::Socket => 6,
        FileKind::Symlink => 7,
    }
}
