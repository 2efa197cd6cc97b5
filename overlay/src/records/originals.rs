//! The contents that small lower files had when the view took them, which a merge starts from.
//!
//! Each is a file in the work folder, named after its stamp, so none is taken for another version's.

use std::ffi::OsString;

use plyfs_host::{Access, Handle};
use plyfs_layer_index::{Entry, FileKind, Index, Result, Timestamp};
use rustix::io::Errno;

use super::stamp::Stamp;
use super::unless_full;
use crate::upper::write_all;
use crate::work::{Shape, make};

pub(crate) const FOLDER: &str = "originals";
/// No larger file is merged.
pub const LARGEST_MERGED: u64 = 4 << 20;

pub(crate) fn is_wanted(stamp: &Stamp) -> bool {
    FileKind::from_mode(stamp.mode) == Some(FileKind::File) && stamp.size <= LARGEST_MERGED
}

/// Keeps the contents of `entry`, if that still has `stamp`.
pub(crate) fn take(work: &Handle, (index, entry): (&Index, &Entry), stamp: &Stamp) -> Result<()> {
    let read = || -> Result<_> {
        let mut data = vec![0; stamp.size as usize];
        let length = index.open_data(entry)?.read_at(&mut data, 0)?;
        let now = Stamp::of(index, entry, &index.metadata(entry)?)?;
        Ok(Some(data).filter(|data| length == data.len() && name_of(&now) == name_of(stamp)))
    };
    match read() {
        Ok(data) => data.map_or(Ok(()), |data| keep(work, stamp, &data)),
        // Without an original, a later change to the real file is a conflict.
        Err(error)
            if [Errno::ACCESS, Errno::NOENT, Errno::STALE].iter().any(|&it| error.is(it)) =>
        {
            Ok(())
        }
        Err(error) => Err(error),
    }
}

pub(crate) fn keep(work: &Handle, stamp: &Stamp, data: &[u8]) -> Result<()> {
    let write = || {
        let folder = match make((work, FOLDER.as_ref()), Shape::plain(FileKind::Directory), 0o700) {
            Err(error) if error.is(Errno::EXIST) => work.open_dir(FOLDER.as_ref())?,
            made => made?,
        };
        match make((&folder, &name_of(stamp)), Shape::plain(FileKind::File), 0o600) {
            Err(error) if error.is(Errno::EXIST) => Ok(()),
            made => write_all(&made?, data),
        }
    };
    unless_full(write())
}

pub(crate) fn find(work: &Handle, stamp: &Stamp) -> Result<Option<Vec<u8>>> {
    let open = |folder: Handle| folder.open(&name_of(stamp), Access::Read);
    let file = match work.open_dir(FOLDER.as_ref()).and_then(open) {
        Err(Errno::NOENT) => return Ok(None),
        opened => opened?,
    };
    let mut data = vec![0; stamp.size.min(LARGEST_MERGED) as usize];
    let length = file.read_at(&mut data, 0)?;
    // A crash or a full disk may have left it short. With a hole it is no text, and equals no version.
    Ok(Some(data).filter(|_| length as u64 == stamp.size))
}

fn name_of(
    &Stamp { ino, size, ctime: Timestamp { seconds, nanoseconds }, .. }: &Stamp,
) -> OsString {
    format!("{ino:x}-{size:x}-{seconds:x}.{nanoseconds:x}").into()
}
