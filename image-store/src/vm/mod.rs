//! An image as two disks that a guest's own kernel merges: EROFS below, ext4 above.

mod ext4;
mod guest_disk;
mod lower;
mod seed;
mod upper;

use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use plyfs_erofs as erofs;
use plyfs_host::Contents;
use plyfs_overlay::ChangeSet;

pub use self::guest_disk::{GuestDisk, Privileges};
use crate::disk::{private_file_in, replace, sync_folder, sync_parent};
use crate::error::Context;
use crate::lock::FolderLock;
use crate::store::index::{is_patch, write_whole};
use crate::{Image, Store};

/// How the read-only disk is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    /// How many files it can hold at least. By default, one for each 16 KiB.
    pub inodes: Option<u64>,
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
        let refuse_to_replace =
            || match disks.upper.symlink_metadata().if_there().at(&disks.upper)? {
                Some(_) if !options.replace => {
                    let cause = "exists, and may hold a VM's state; give --force to replace it";
                    Err(io::Error::new(
                        ErrorKind::AlreadyExists,
                        format!("{:?} {cause}", disks.upper),
                    ))
                }
                _ => Ok(()),
            };
        refuse_to_replace()?;
        let _no_pruning = self.lock_to_read()?;
        let image = &Image { files: Self::finished(&image.files)?, ..image.clone() };
        // A raw disk can be made from a store that cannot be written.
        let copy = options.format == DiskFormat::Raw && is_patch(&image.files.index);
        let copy = copy.then(|| private_file_in(&std::env::temp_dir())).transpose()?;
        let index = match &copy {
            Some(copy) => {
                write_whole(&image.files.index, copy.as_file()).map(|()| copy.path().into())?
            }
            None => Self::with_whole_index(&image.files)?.index,
        };
        let index = erofs::Image::open(&index)?;
        let pieces = lower::pieces(&index, &image.files)?;
        let plan = upper::Plan::new(&index, &image.files, options)?;
        fs::create_dir_all(&folder).at(&folder)?;
        // Of two that write here at once, the second must find the first one's disks.
        let _lock = FolderLock::wait_for(&folder)?;
        refuse_to_replace()?;

        // Both are whole before either gets its name.
        let (upper, lower) = (private_file_in(&folder)?, private_file_in(&folder)?);
        plan.write(upper.as_file()).at(&disks.upper)?;
        match options.format {
            DiskFormat::Raw => lower::write_raw(&pieces, lower.as_file()),
            DiskFormat::Vmdk => lower::write_vmdk(&pieces, lower.as_file(), &self.root, &folder),
        }
        .at(&disks.lower)?;
        // Only now, so that one commit of the host's journal serves both files.
        upper.as_file().sync_all().at(&disks.upper)?;
        replace(&disks.lower, lower)?;
        if options.format == DiskFormat::Vmdk {
            let advice = "the store cannot note that its layers are in use; use --format raw";
            self.pin(image, &disks.lower).about(advice)?;
        }
        // Last, so that a failed run loses no VM's state, and leaves nothing in the way of the next.
        upper.persist(&disks.upper).at(&disks.upper)?;
        sync_folder(&folder)?;
        sync_parent(&folder)?;
        Ok(disks)
    }
}

/// The stretches of a file that are not holes, widened to whole blocks.
fn data_ranges(contents: &Contents, size: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut offset) = (Vec::new(), 0);
    while let Some(data) = contents.data_within(offset..size)? {
        offset = data.end.next_multiple_of(erofs::BLOCK_SIZE).min(size);
        ranges.push(data.start - data.start % erofs::BLOCK_SIZE..offset);
    }
    Ok(ranges)
}
