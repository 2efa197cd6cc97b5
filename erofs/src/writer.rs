//! Writing a tree's metadata. The same tree always gives the same bytes.
//!
//! After the superblock, the device table and any file data come all inodes, each directory's
//! together, and then the whole blocks of large directories and symlinks.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use plyfs_host::{FileKind, is_plain_name};
use zerocopy::{FromZeros, IntoBytes};

use crate::directory::{self, Listed};
use crate::format::*;
use crate::{Blob, Body, Inode, InodeId, Tree};

/// Device numbers have 16 bits.
pub const MOST_BLOBS: usize = u16::MAX as usize;
/// Tools keep a chunk's size in 32 bits.
const LARGEST_CHUNK_BITS: u32 = 30;
/// Programs take an entry with inode number 0 for a deleted one.
const FIRST_INODE_AT: u64 = 2 * SLOT;

/// What is known of an inode before any is written.
#[derive(Clone, Copy, Default)]
struct Place {
    number: u64,
    nlink: u32,
    parent: usize,
    /// How much of its directory or symlink data follows the inode.
    inline: usize,
}

struct Writer<'a> {
    tree: &'a Tree,
    /// What is added to each inode's number. Only in a patch is it not 0.
    first_number: u64,
    order: Vec<InodeId>,
    places: Vec<Place>,
}

/// Whether the format has room for this attribute.
pub fn can_hold_xattr(name: &OsStr, value: &[u8]) -> bool {
    encode_xattr(name, value).is_some()
}

/// Writes `tree` into `out`, whose first `data_blocks` hold file data, all but block 0. Returns the
/// image's size in blocks. When the image and its `blobs` are joined in order, that is one disk.
pub fn write(tree: &Tree, blobs: &[Blob], out: &File, data_blocks: u32) -> io::Result<u32> {
    write_from(0, tree, blobs, out, data_blocks)
}

pub(crate) fn write_from(
    first_number: u64,
    tree: &Tree,
    blobs: &[Blob],
    out: &File,
    data_blocks: u32,
) -> io::Result<u32> {
    let table_at = SUPERBLOCK_AT + size_of::<Superblock>() as u64;
    let header_blocks =
        (table_at + (blobs.len() * size_of::<DeviceSlot>()) as u64).div_ceil(BLOCK_SIZE);
    if blobs.len() > MOST_BLOBS || data_blocks > 1 && header_blocks > 1 {
        return Err(unfit("it has too many layers"));
    }
    let metadata_block = header_blocks.max(data_blocks.into());
    let mut writer = Writer::new(tree, first_number)?;
    let tail_block = metadata_block + writer.place_inodes()?.div_ceil(BLOCK_SIZE);
    let blocks = writer.write_inodes(out, metadata_block, tail_block)?;
    out.set_len(u64::from(blocks) * BLOCK_SIZE)?;

    let mut superblock = Superblock::new_zeroed();
    superblock.magic = MAGIC.into();
    superblock.optional_features = FEATURE_MTIME.into();
    superblock.block_bits = BLOCK_BITS;
    superblock.root = (writer.places[Tree::ROOT.0].number as u16).into();
    superblock.inodes = (writer.order.len() as u64).into();
    superblock.blocks = blocks.into();
    superblock.metadata_block = block_number(metadata_block)?.into();
    if !blobs.is_empty() {
        superblock.required_features = (FEATURE_CHUNKS | FEATURE_DEVICES).into();
        superblock.devices = (blobs.len() as u16).into();
        superblock.device_table_slot = ((table_at / size_of::<DeviceSlot>() as u64) as u16).into();
    }
    if first_number > 0 {
        superblock.required_features |= FEATURE_PATCH;
    }
    let (mut header, mut joined_at) = (superblock.as_bytes().to_vec(), blocks);
    for blob in blobs {
        let mut slot = DeviceSlot::new_zeroed();
        let tag = slot.tag.get_mut(..blob.tag.len()).ok_or_else(|| unfit("a tag is too long"))?;
        tag.copy_from_slice(blob.tag.as_bytes());
        (slot.blocks, slot.joined_at_block) = (blob.blocks.into(), joined_at.into());
        joined_at = block_number(u64::from(joined_at) + u64::from(blob.blocks))?;
        header.extend(slot.as_bytes());
    }
    out.write_all_at(&header, SUPERBLOCK_AT)?;
    Ok(blocks)
}

impl<'a> Writer<'a> {
    /// Finds the inodes that have a name, and counts their links.
    fn new(tree: &'a Tree, first_number: u64) -> io::Result<Self> {
        let (mut order, mut places) = (vec![Tree::ROOT], vec![Place::default(); tree.next_id().0]);
        places[Tree::ROOT.0].nlink = 2;
        let mut next = 0;
        while let Some(&dir) = order.get(next) {
            next += 1;
            for (name, &id) in tree.entries(dir).into_iter().flatten() {
                let (body, is_new) = (&tree[id].body, places[id.0].nlink == 0);
                let (is_dir, is_own) =
                    (body.kind() == FileKind::Directory, !matches!(body, Body::InBase { .. }));
                if !is_plain_name(name)
                    || name.len() > 255
                    || is_dir && !is_new
                    || !is_own && first_number == 0
                {
                    return Err(unfit(format_args!("it cannot have the entry {name:?}")));
                }
                order.extend((is_new && is_own).then_some(id));
                places[id.0].nlink += 1 + u32::from(is_dir);
                places[id.0].parent = dir.0;
                places[dir.0].nlink += u32::from(is_dir);
            }
        }
        Ok(Self { tree, first_number, order, places })
    }

    /// Returns the size of all inodes. None crosses a block, unless its attributes are that large.
    fn place_inodes(&mut self) -> io::Result<u64> {
        let mut at = FIRST_INODE_AT;
        for &id in &self.order {
            let inode = &self.tree[id];
            let head = size_of::<RawInode>() + encode_xattrs(inode)?.len();
            let tail = self.own_data(id).len() % BLOCK;
            let inline = if head + tail <= BLOCK { tail } else { 0 };
            let size = match chunks(inode)?.1.len() {
                0 => head + inline,
                chunks => head.next_multiple_of(size_of::<Chunk>()) + chunks * size_of::<Chunk>(),
            } as u64;
            if at % BLOCK_SIZE + size > BLOCK_SIZE {
                at = at.next_multiple_of(BLOCK_SIZE);
            }
            (self.places[id.0].number, self.places[id.0].inline) = (at / SLOT, inline);
            at = (at + size).next_multiple_of(SLOT);
        }
        Ok(at)
    }

    /// Returns the block after the last.
    fn write_inodes(
        &self,
        out: &File,
        metadata_block: u64,
        mut tail_block: u64,
    ) -> io::Result<u32> {
        let mut stream = BufWriter::with_capacity(1 << 16, out);
        stream.seek(SeekFrom::Start(metadata_block * BLOCK_SIZE))?;
        let mut at = 0;
        for (serial, &id) in self.order.iter().enumerate() {
            let (inode, place, data) = (&self.tree[id], self.places[id.0], self.own_data(id));
            let (xattrs, (chunk_format, chunks)) = (encode_xattrs(inode)?, chunks(inode)?);
            let (whole, inline) = data.split_at(data.len() - place.inline);
            let (format, size, field) = match &inode.body {
                Body::File(extent) if !chunks.is_empty() => (CHUNKED, extent.size, chunk_format),
                Body::File(extent) if extent.size > 0 => (PLAIN, extent.size, extent.block),
                Body::CharDevice(device) | Body::BlockDevice(device) => (PLAIN, 0, device.packed()),
                _ => (
                    if inline.is_empty() { PLAIN } else { INLINE },
                    data.len() as u64,
                    if whole.is_empty() { 0 } else { block_number(tail_block)? },
                ),
            };
            out.write_all_at(whole, tail_block * BLOCK_SIZE)?;
            tail_block += whole.len().div_ceil(BLOCK) as u64;
            let words = xattrs.len().checked_sub(XATTR_HEADER).map_or(0, |rest| rest / 4 + 1);
            let raw = RawInode {
                format: format.into(),
                xattr_words: u16::try_from(words)
                    .map_err(|_| unfit("a file has too many attributes"))?
                    .into(),
                mode: ((inode.body.kind().mode_bits() | inode.permissions & 0o7777) as u16).into(),
                size: size.into(),
                data: field.into(),
                serial: (serial as u32 + 1).into(),
                uid: inode.uid.into(),
                gid: inode.gid.into(),
                seconds: (inode.mtime.seconds as u64).into(),
                nanoseconds: inode.mtime.nanoseconds.into(),
                nlink: place.nlink.into(),
                ..RawInode::new_zeroed()
            };
            let mut bytes = vec![0; (place.number * SLOT - at) as usize];
            let start = bytes.len();
            bytes.extend([raw.as_bytes(), &xattrs, inline].concat());
            if !chunks.is_empty() {
                bytes.resize(start + (bytes.len() - start).next_multiple_of(size_of::<Chunk>()), 0);
                bytes.extend(chunks.as_bytes());
            }
            stream.write_all(&bytes)?;
            at += bytes.len() as u64;
        }
        stream.flush()?;
        block_number(tail_block)
    }

    /// The data of a directory or symlink. Its length does not depend on the inodes' numbers.
    fn own_data(&self, id: InodeId) -> Vec<u8> {
        let entries = match &self.tree[id].body {
            Body::Symlink(target) => return target.as_bytes().into(),
            Body::Directory(entries) => entries,
            _ => return Vec::new(),
        };
        let listed = |name, id: usize, kind| match self.tree[InodeId(id)].body {
            Body::InBase { number, .. } => Listed { name, inode: number, kind },
            _ => Listed { name, inode: self.first_number + self.places[id].number, kind },
        };
        let dots = [(&b"."[..], id.0), (b"..", self.places[id.0].parent)];
        let dots = dots.map(|(name, id)| listed(name, id, FileKind::Directory));
        let others = entries
            .iter()
            .map(|(name, &id)| listed(name.as_bytes(), id.0, self.tree[id].body.kind()));
        let mut all: Vec<_> = dots.into_iter().chain(others).collect();
        all.sort_by_key(|entry| entry.name);
        directory::encode(&all)
    }
}

/// The `data` field and the chunks of a file whose data lies in a blob.
fn chunks(inode: &Inode) -> io::Result<(u32, Vec<Chunk>)> {
    let extent = match inode.body {
        Body::File(extent) if extent.device != 0 && extent.size > 0 => extent,
        _ => return Ok((0, Vec::new())),
    };
    let blocks = block_number(extent.size.div_ceil(BLOCK_SIZE))?;
    block_number(u64::from(extent.block) + u64::from(blocks))?;
    let bits = u64::from(blocks)
        .next_power_of_two()
        .ilog2()
        .min(LARGEST_CHUNK_BITS - u32::from(BLOCK_BITS));
    let chunk = |offset: u32| Chunk {
        unused: 0.into(),
        device: extent.device.into(),
        block: (extent.block + offset).into(),
    };
    Ok((bits | CHUNKS_NAME_DEVICES, (0..blocks).step_by(1 << bits).map(chunk).collect()))
}

fn encode_xattrs(inode: &Inode) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; if inode.xattrs.is_empty() { 0 } else { XATTR_HEADER }];
    for (name, value) in &inode.xattrs {
        let entry = encode_xattr(name, value);
        bytes.extend(
            entry.ok_or_else(|| unfit(format_args!("it cannot have the attribute {name:?}")))?,
        );
    }
    Ok(bytes)
}

fn encode_xattr(name: &OsStr, value: &[u8]) -> Option<Vec<u8>> {
    let (prefix, rest) = XATTR_PREFIXES.iter().find_map(|&(number, prefix)| {
        let rest = name.as_bytes().strip_prefix(prefix.as_bytes())?;
        (rest.is_empty() != prefix.ends_with('.') && name.len() <= 255).then_some((number, rest))
    })?;
    let value_length = u16::try_from(value.len()).ok()?.into();
    let entry = XattrEntry { name_length: rest.len() as u8, prefix, value_length };
    let mut bytes = [entry.as_bytes(), rest, value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    (!rest.contains(&0)).then_some(bytes)
}

fn block_number(block: u64) -> io::Result<u32> {
    // The highest number marks a hole.
    u32::try_from(block)
        .ok()
        .filter(|&block| block < u32::MAX)
        .ok_or_else(|| unfit("it holds 16 TiB or more"))
}

fn unfit(reason: impl std::fmt::Display) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidInput,
        format!("the tree does not fit into EROFS: {reason}"),
    )
}
