//! A stretch of a file, mapped so that the kernel can copy it straight into a reply.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use fuser::ReplyData;
use memmap2::{Mmap, MmapOptions};

/// The server never touches the bytes. So a file that shrinks or cannot be read raises no signal:
/// the reply fails, and the kernel asks again for the pages that a program waits for.
pub(crate) struct Mapping(Mmap);

impl Mapping {
    /// Whether a read of a file that was opened with `flags` is asked again when it fails.
    pub(crate) fn suits(flags: i32) -> bool {
        super::reads_through_cache(flags)
    }

    /// `None` where `pread` must do: at the end, and in a file with holes, which tmpfs would fill.
    pub(crate) fn of(file: BorrowedFd<'_>, offset: u64, length: usize) -> Option<Self> {
        let stat = rustix::fs::fstat(file).ok()?;
        let (size, allocated) = (stat.st_size as u64, (stat.st_blocks as u64).saturating_mul(512));
        if offset.checked_add(length as u64)? > size || allocated < size {
            return None;
        }
        // SAFETY: only the kernel reads the mapping, so a change of the file harms nothing here.
        unsafe { MmapOptions::new().offset(offset).len(length).populate().map(&file) }
            .ok()
            .map(Self)
    }

    pub(crate) fn send(&self, reply: ReplyData) {
        reply.data(&self.0);
    }
}
