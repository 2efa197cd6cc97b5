//! A regular file's data: all of an open file, or a stretch of an image's blob.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::fs::{self, SeekFrom};
use rustix::io::{Errno, Result};

use super::Handle;

pub struct Contents {
    file: Arc<Handle>,
    stretch: Option<Range<u64>>,
    supply: Option<Arc<dyn Supply>>,
}

/// What fills a blob that has only some of its data yet.
pub trait Supply: Send + Sync {
    /// Returns once the blob has the right bytes in `range`.
    fn fill(&self, range: Range<u64>) -> crate::Result<()>;
}

impl Contents {
    pub fn whole(file: Arc<Handle>) -> Self {
        Self { file, stretch: None, supply: None }
    }

    pub fn stretch(file: Arc<Handle>, stretch: Range<u64>) -> Self {
        Self { file, stretch: Some(stretch), supply: None }
    }

    /// A stretch of which each part is asked of `supply` before it is read.
    pub fn supplied(file: Arc<Handle>, stretch: Range<u64>, supply: Arc<dyn Supply>) -> Self {
        Self { file, stretch: Some(stretch), supply: Some(supply) }
    }

    /// Whether a read may have to wait for a network.
    pub fn is_supplied(&self) -> bool {
        self.supply.is_some()
    }

    /// The file, if all of it is meant.
    pub fn as_whole(&self) -> Option<&Arc<Handle>> {
        self.stretch.is_none().then_some(&self.file)
    }

    pub fn size(&self) -> Result<u64> {
        match &self.stretch {
            Some(stretch) => Ok(stretch.end - stretch.start),
            None => Ok(self.file.metadata()?.size),
        }
    }

    /// The file, offset and length to use for up to `length` bytes from `offset` on.
    pub fn locate(&self, offset: u64, length: usize) -> crate::Result<(&Handle, u64, usize)> {
        let Some(stretch) = &self.stretch else { return Ok((&self.file, offset, length)) };
        let start = stretch.start.saturating_add(offset).min(stretch.end);
        let length = (stretch.end - start).min(length as u64);
        self.supply.iter().try_for_each(|supply| supply.fill(start..start + length))?;
        Ok((&self.file, start, length as usize))
    }

    /// Fills `buffer` from `offset` on. It stays short only at the end.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> crate::Result<usize> {
        let (file, offset, length) = self.locate(offset, buffer.len())?;
        match file.read_at(&mut buffer[..length], offset)? {
            read if read < length && self.stretch.is_some() => Err(Errno::IO.into()),
            read => Ok(read),
        }
    }

    /// The same for `length` bytes, of which `read` fills a range from a file and offset.
    pub fn read_with(
        &self,
        offset: u64,
        length: usize,
        mut read: impl FnMut(BorrowedFd<'_>, u64, Range<usize>) -> io::Result<usize>,
    ) -> crate::Result<usize> {
        let ((file, offset, length), mut filled) = (self.locate(offset, length)?, 0);
        while filled < length {
            match read(file.as_fd(), offset.saturating_add(filled as u64), filled..length)? {
                0 if self.stretch.is_some() => return Err(Errno::IO.into()),
                0 => break,
                count => filled += count,
            }
        }
        Ok(filled)
    }

    /// Writes the first `size` bytes to `out`.
    pub fn copy_to(&self, out: &mut dyn io::Write, size: u64) -> io::Result<()> {
        const CHUNK: u64 = 1 << 18;
        let mut buffer = vec![0; size.min(CHUNK) as usize];
        (0..size).step_by(CHUNK as usize).try_for_each(|offset| {
            let chunk = &mut buffer[..(size - offset).min(CHUNK) as usize];
            match self.read_at(chunk, offset)? < chunk.len() {
                true => Err(io::Error::other("it shrank while it was read")),
                false => out.write_all(chunk),
            }
        })
    }

    /// The first data at or after `offset`, or `ENXIO`.
    pub fn next_data(&self, offset: u64) -> Result<u64> {
        match (self.seek(offset, SeekFrom::Data)?, &self.stretch) {
            (found, Some(stretch)) if found == stretch.end - stretch.start => Err(Errno::NXIO),
            (found, _) => Ok(found),
        }
    }

    /// The first hole at or after `offset`. The end counts as one.
    pub fn next_hole(&self, offset: u64) -> Result<u64> {
        self.seek(offset, SeekFrom::Hole)
    }

    /// The first stretch of data within `range`. Where the filesystem knows no holes, all is data.
    pub fn data_within(&self, range: Range<u64>) -> Result<Option<Range<u64>>> {
        if range.is_empty() {
            return Ok(None);
        }
        let start = match self.next_data(range.start) {
            Ok(start) if start < range.end => start.max(range.start),
            Ok(_) | Err(Errno::NXIO) => return Ok(None),
            Err(Errno::INVAL | Errno::NOTSUP) => return Ok(Some(range)),
            Err(errno) => return Err(errno),
        };
        let hole = self.next_hole(start)?;
        Ok(Some(start..if hole > start { hole.min(range.end) } else { range.end }))
    }

    fn seek(&self, offset: u64, what: fn(u64) -> SeekFrom) -> Result<u64> {
        let Some(stretch) = &self.stretch else { return fs::seek(&*self.file, what(offset)) };
        let start = stretch.start.checked_add(offset).filter(|start| stretch.contains(start));
        let found = match what(start.ok_or(Errno::NXIO)?) {
            // The blob's holes are only what has not arrived.
            SeekFrom::Data(start) if self.is_supplied() => start,
            _ if self.is_supplied() => stretch.end,
            from => fs::seek(&*self.file, from)?,
        };
        Ok(found.clamp(stretch.start, stretch.end) - stretch.start)
    }
}
