//! Copying a file's contents: by reflink where that works, and otherwise without filling its holes.

use std::ops::Range;

use plyfs_host::{Contents, Handle};
use plyfs_layer_index::Result;
use rustix::fs;
use rustix::io::Errno;

use crate::sys;
use crate::sys::unless_killed;

const CHUNK: u64 = 1 << 20;
/// After this much, a copy looks whether anyone still waits for it.
const STRETCH: u64 = 16 << 20;

/// Copies at most `limit` bytes into `to`, which holds no other data. Returns how many were not holes.
pub(crate) fn copy_data(from: &Contents, to: &Handle, limit: u64) -> Result<u64> {
    let whole_size = from.size()?;
    let size = whole_size.min(limit);
    if size == 0 {
        return Ok(0);
    }
    // Whatever stops a reflink and matters stops the copy too.
    if let Some(file) = from.as_whole()
        && size == whole_size
        && sys::reflink(file, to).is_ok()
    {
        return Ok(size.min(file.metadata()?.blocks * 512));
    }
    let (mut offset, mut copied, mut in_kernel) = (0, 0, true);
    while let Some(Range { start, end }) = from.data_within(offset..size)? {
        offset = start;
        while offset < end {
            let (file, at, length) = from.locate(offset, (end - offset).min(STRETCH) as usize)?;
            let count = match in_kernel.then(|| sys::copy_range(file, at, to, offset, length)) {
                None => copy_through_memory(from, to, offset, end)?,
                Some(Ok(0) | Err(Errno::XDEV | Errno::NOSYS | Errno::NOTSUP | Errno::INVAL)) => {
                    in_kernel = false;
                    continue;
                }
                Some(Err(Errno::INTR)) => continue,
                Some(other) => other?,
            };
            if (copied + count as u64) / STRETCH > copied / STRETCH {
                unless_killed()?;
            }
            offset += count as u64;
            copied += count as u64;
        }
    }
    if offset < size {
        fs::ftruncate(to, size)?;
    }
    Ok(copied)
}

pub(crate) fn write_all(file: &Handle, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::retry_on_intr(|| rustix::io::write(file, bytes))?..];
    }
    Ok(())
}

fn copy_through_memory(from: &Contents, to: &Handle, offset: u64, end: u64) -> Result<usize> {
    let mut buffer = vec![0; (end - offset).min(CHUNK) as usize];
    match from.read_at(&mut buffer, offset)? {
        0 => Err(plyfs_layer_index::Error::because(
            Errno::IO,
            "a lower file shrank while it was copied up",
        )),
        count => {
            Ok(rustix::io::retry_on_intr(|| rustix::io::pwrite(to, &buffer[..count], offset))?)
        }
    }
}
