//! The read-only disk: the merged index, then each layer's blob where the index expects it.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use plyfs_erofs::{BLOCK_SIZE, Image};
use plyfs_host::{Contents, Handle};
use plyfs_layer_index::ImageFiles;

use super::data_ranges;
use crate::error::{Context, refuse};

const SECTOR: u64 = 512;
/// The descriptor's type promises extents below 2 GiB.
const LARGEST_EXTENT: u64 = 2047 << 20;
/// QEMU reads no longer path, and no larger descriptor.
const LONGEST_PATH: usize = 511;
const LARGEST_DESCRIPTOR: u64 = (1 << 20) - 1;
/// A symlink beside the descriptor, for a store whose path cannot be written in one.
const STORE_LINK: &str = "store";

pub(super) struct Piece {
    path: PathBuf,
    size: u64,
}

pub(super) fn pieces(index: &Image, files: &ImageFiles) -> io::Result<Vec<Piece>> {
    let mut pieces = vec![Piece { path: index.path().into(), size: index.size() }];
    for blob in index.blobs()? {
        let (path, size) =
            (files.blobs.join(blob.file_name()), u64::from(blob.blocks) * BLOCK_SIZE);
        if fs::metadata(&path).if_there().at(&path)?.is_none_or(|file| file.len() < size) {
            return Err(refuse(format_args!(
                "the layer {path:?} is missing or cut short; import the image again"
            )));
        }
        pieces.push(Piece { path, size });
    }
    Ok(pieces)
}

pub(super) fn write_vmdk(
    pieces: &[Piece],
    mut file: &File,
    store: &Path,
    folder: &Path,
) -> io::Result<()> {
    let is_direct = pieces.iter().all(|piece| spelt(&piece.path).is_some());
    if !is_direct {
        link_store(store, &folder.join(STORE_LINK))?;
    }
    let mut out = BufWriter::new(file);
    writeln!(out, "# Disk DescriptorFile\nversion=1\nCID=fffffffe\nparentCID=ffffffff")?;
    writeln!(out, "createType=\"twoGbMaxExtentFlat\"\n\n# Extent description")?;
    for Piece { path, size } in pieces {
        let linked = path.strip_prefix(store).map(|inner| Path::new(STORE_LINK).join(inner));
        let path = linked.as_deref().ok().filter(|_| !is_direct).unwrap_or(path);
        let name =
            spelt(path).ok_or_else(|| refuse(format_args!("a VMDK cannot name {path:?}")))?;
        for offset in (0..*size).step_by(LARGEST_EXTENT as usize) {
            let length = (size - offset).min(LARGEST_EXTENT);
            writeln!(out, "RW {} FLAT \"{name}\" {}", length / SECTOR, offset / SECTOR)?;
        }
    }
    let (heads, sectors) = (16, 63);
    let cylinders =
        pieces.iter().map(|piece| piece.size).sum::<u64>().div_ceil(heads * sectors * SECTOR);
    writeln!(out, "\n# The Disk Data Base\n#DDB\n\nddb.virtualHWVersion = \"4\"")?;
    writeln!(out, "ddb.geometry.cylinders = \"{cylinders}\"\nddb.geometry.heads = \"{heads}\"")?;
    writeln!(out, "ddb.geometry.sectors = \"{sectors}\"\nddb.adapterType = \"ide\"")?;
    out.into_inner()?;
    match file.stream_position()? <= LARGEST_DESCRIPTOR {
        true => Ok(()),
        false => Err(refuse("the image has more layers than a VMDK can name; use --format raw")),
    }
}

/// A descriptor has no way to escape anything, and readers differ on what is not ASCII.
fn spelt(path: &Path) -> Option<&str> {
    let is_plain = |byte: u8| (byte == b' ' || byte.is_ascii_graphic()) && !b"\"\\".contains(&byte);
    path.to_str().filter(|text| text.len() <= LONGEST_PATH && text.bytes().all(is_plain))
}

fn link_store(store: &Path, link: &Path) -> io::Result<()> {
    match symlink(store, link) {
        Err(_) if link.canonicalize().ok() == Some(store.canonicalize()?) => Ok(()),
        made => made.about(format_args!(
            "a VMDK cannot name {store:?}, and no symlink to it can be made at {link:?}"
        )),
    }
}

/// On Linux the copying is the kernel's, which shares blocks where it can.
pub(super) fn write_raw(pieces: &[Piece], mut out: &File) -> io::Result<()> {
    let mut start = 0;
    for Piece { path, size } in pieces {
        let (mut file, handle) = (File::open(path).at(path)?, Handle::open_file(path).at(path)?);
        for range in data_ranges(&Contents::whole(handle.into()), *size).at(path)? {
            file.seek(SeekFrom::Start(range.start))?;
            out.seek(SeekFrom::Start(start + range.start))?;
            let length = range.end - range.start;
            if io::copy(&mut (&file).take(length), &mut out)? < length {
                return Err(refuse(format_args!("{path:?} shrank while it was copied")));
            }
        }
        start += size;
    }
    out.set_len(start)
}
