//! An image as two disks that a guest's own kernel merges: EROFS below, ext4 above.

mod lower;
mod seed;
mod upper;

use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use plyfs_layer_index::erofs;
use plyfs_layer_index::host::Contents;
use plyfs_overlay::ChangeSet;
use rustix::io::Errno;
use serde::Serialize;

use crate::support::{Context, replace, sync_parent, temporary_in};
use crate::{Image, Store};

/// How the read-only disk is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DiskFormat {
    /// A descriptor that points into the store, and copies nothing.
    #[default]
    Vmdk,
    /// One file that needs no store.
    Raw,
}

/// What disks to make.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct DiskOptions<'a> {
    /// That of the read-only disk.
    pub format: DiskFormat,
    /// The size of the writable disk, in bytes.
    pub size: u64,
    /// How many files it can hold. By default, one for each 16 KiB.
    pub inodes: Option<u32>,
    /// The changes to the image that it starts with.
    pub changes: Option<&'a ChangeSet<'a>>,
    /// Replace a writable disk that is there, with all that a guest wrote to it.
    pub replace: bool,
}

impl Default for DiskOptions<'_> {
    fn default() -> Self {
        Self {
            format: DiskFormat::Vmdk,
            size: 16 << 30,
            inodes: None,
            changes: None,
            replace: false,
        }
    }
}

/// The disks that were made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Disks {
    /// The image, as EROFS.
    pub lower: PathBuf,
    /// ext4, with the folders `upper` and `work`.
    pub upper: PathBuf,
}

impl Store {
    /// Writes the two disks of `image` into `folder`, which is created if it is missing. The files
    /// that a VMDK points to are safe from [`prune`](Self::prune) for as long as it stays there.
    pub fn write_disks(
        &self,
        image: &Image,
        folder: &Path,
        options: &DiskOptions<'_>,
    ) -> io::Result<Disks> {
        let folder = std::path::absolute(folder).at(folder)?;
        let lower_name = if options.format == DiskFormat::Raw { "lower.raw" } else { "lower.vmdk" };
        let disks = Disks { lower: folder.join(lower_name), upper: folder.join("upper.ext4") };
        let in_the_way = || {
            let cause = format!(
                "{:?} exists, and may hold a VM's state; give --force to replace it",
                disks.upper
            );
            io::Error::new(ErrorKind::AlreadyExists, cause)
        };
        if !options.replace && disks.upper.symlink_metadata().is_ok() {
            return Err(in_the_way());
        }
        let _no_pruning = self.lock_to_read()?;
        let index = erofs::Image::open(&image.files.index)?;
        let plan = upper::Plan::new(&index, options)?;
        fs::create_dir_all(&folder).at(&folder)?;

        // Both are whole before either gets its name.
        let (upper, lower) =
            (temporary_in(&folder).at(&folder)?, temporary_in(&folder).at(&folder)?);
        plan.write(upper.as_file()).and_then(|()| upper.as_file().sync_all()).at(&disks.upper)?;
        let pieces = lower::pieces(&index, &image.files)?;
        match options.format {
            DiskFormat::Raw => lower::write_raw(&pieces, lower.as_file()),
            DiskFormat::Vmdk => lower::write_vmdk(&pieces, lower.as_file(), &self.root, &folder),
        }
        .at(&disks.lower)?;
        match options.replace {
            true => upper.persist(&disks.upper),
            false => upper.persist_noclobber(&disks.upper),
        }
        .map_err(|failed| {
            if failed.error.kind() == ErrorKind::AlreadyExists {
                in_the_way()
            } else {
                failed.error
            }
        })?;
        replace(&disks.lower, lower)?;
        if options.format == DiskFormat::Vmdk {
            self.pin(image, &disks.lower)?;
        }
        sync_parent(&folder)?;
        Ok(disks)
    }
}

/// The stretches of a file that are not holes, widened to whole blocks.
fn data_ranges(contents: &Contents, size: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut offset) = (Vec::new(), 0);
    while offset < size {
        let (start, end) = match contents.next_data(offset) {
            Ok(start) => (start, contents.next_hole(start)?),
            Err(Errno::NXIO) => break,
            Err(Errno::INVAL | Errno::NOTSUP) => (offset, size),
            Err(errno) => return Err(errno.into()),
        };
        let start = (start - start % erofs::BLOCK_SIZE).clamp(offset, size);
        offset = end.max(start + 1).next_multiple_of(erofs::BLOCK_SIZE).min(size);
        ranges.extend((start < offset).then_some(start..offset));
    }
    Ok(ranges)
}
