//! The writable disk: a sparse, journaled ext4 with the folders that overlayfs needs.

use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;

use mkext4::{FsBuilder, InodeCount, Layout, Meta, Options, ROOT, RegionSink};
use plyfs_erofs::{BLOCK_SIZE, Image};
use plyfs_layer_index::{ImageFiles, Timestamp};

use super::DiskOptions;
use super::seed::{Data, Seeder};
use crate::error::refuse;

/// The blocks of a group.
const GROUP: u64 = 32768;
/// mkext4 packs the tables of 16 groups together, and goes wrong if they outgrow the first.
const INODES_IN_GROUP: u64 = 32000;
/// What a last group needs for its tables, at worst.
const SMALLEST_GROUP: u64 = 4096;
/// A journal must fit, and mkext4 keeps every group's bitmaps in memory.
const SIZES: RangeInclusive<u64> = 16 << 20..=2 << 40;
/// Those of ext4 itself, `upper`, `work` and what overlayfs makes there.
const OWN_INODES: u64 = 16;

/// An attribute of `work`, which says what the changes on the disk were made over.
pub(super) const IMAGE_MARK: &str = "user.plyfs.chain";

pub(super) fn image_mark(image: &ImageFiles) -> Vec<u8> {
    image.index.file_stem().unwrap_or_default().as_encoded_bytes().into()
}

pub(super) struct Plan<'a> {
    layout: Layout,
    size: u64,
    data: Vec<Data<'a>>,
}

impl<'a> Plan<'a> {
    /// Finds out all that can be wrong with the options, and writes nothing.
    pub(super) fn new(
        image: &Image,
        files: &ImageFiles,
        wanted: &DiskOptions<'a>,
    ) -> io::Result<Self> {
        if !SIZES.contains(&wanted.size) {
            let size = wanted.size;
            return Err(refuse(format_args!("--size must be from 16M to 2T, not {size} bytes")));
        }
        let (size, now) = (wanted.size - wanted.size % BLOCK_SIZE, Timestamp::now().seconds);
        let blocks = usable_blocks(size / BLOCK_SIZE);
        let unfit = |error| {
            refuse(format_args!(
                "cannot lay out a disk of {size} bytes: {error}; change --size or --inodes"
            ))
        };
        let mut options = Options::new(blocks * BLOCK_SIZE, random_uuid()?, now);
        options.inodes =
            wanted.inodes.map_or(Ok(InodeCount::Auto), |count| inodes(count, blocks))?;
        (options.label, options.reserved_percent) = (Some("plyfs-upper".into()), 0);
        let mut builder = FsBuilder::new(options).map_err(unfit)?;
        let work = builder.mkdir(ROOT, "work", Meta::new(0o700, 0, 0, (now, 0))).map_err(unfit)?;
        builder.set_xattr(work, IMAGE_MARK, &image_mark(files)).map_err(unfit)?;
        let mut seeder = Seeder::new(&mut builder, image)?;
        wanted.changes.map_or(Ok(()), |changes| seeder.add_all(changes))?;
        let data = seeder.finish();
        Ok(Self { layout: builder.seal().map_err(unfit)?, size, data })
    }

    pub(super) fn write(self, file: &File) -> io::Result<()> {
        file.set_len(self.size)?;
        let mut sink = SparseFile(file);
        let mut writer = self.layout.writer(&mut sink).map_err(io::Error::other)?;
        for data in &self.data {
            writer.fill(data.file, &mut data.reader()?).map_err(io::Error::other)?;
        }
        writer.finish().map(drop).map_err(io::Error::other)
    }
}

/// As mke2fs does, and mkext4 does not, this leaves out a last group that is too short.
fn usable_blocks(blocks: u64) -> u64 {
    let rest = blocks % GROUP;
    if rest < SMALLEST_GROUP { blocks - rest } else { blocks }
}

/// mkext4 would give fewer than it is asked for, and not say so.
fn inodes(wanted: u64, blocks: u64) -> io::Result<InodeCount> {
    let count = u32::try_from(wanted.saturating_add(OWN_INODES)).ok();
    let most = blocks.min(blocks.div_ceil(GROUP) * INODES_IN_GROUP) - OWN_INODES;
    count.filter(|_| wanted <= most).map(InodeCount::Exact).ok_or_else(|| {
        refuse(format_args!("this disk has room for {most} inodes; raise --size or lower --inodes"))
    })
}

pub(super) struct SparseFile<'a>(pub(super) &'a File);

impl RegionSink for SparseFile<'_> {
    fn data(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        // Most bitmaps of a new disk are empty.
        match bytes == [0; BLOCK_SIZE as usize] {
            true => Ok(()),
            false => self.0.write_all_at(bytes, offset),
        }
    }

    fn zeros(&mut self, _: u64, _: u64) -> io::Result<()> {
        Ok(())
    }
}

fn random_uuid() -> io::Result<[u8; 16]> {
    let mut uuid = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut uuid)?;
    (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x40, uuid[8] & 0x3f | 0x80);
    Ok(uuid)
}
