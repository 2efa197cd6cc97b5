//! Memory that can be taken from a system call while it reads from it.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use fuser::{INodeNo, Notifier};
use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{MprotectFlags, mprotect};

/// Only the kernel touches the bytes, so that revoking them fails a call and raises no signal.
pub(crate) struct Revocable(MmapRaw);

impl Revocable {
    pub(crate) fn new(length: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(length).map_anon()?.into()))
    }

    /// Fills as much of `part` as `file` has from `offset` on.
    pub(crate) fn fill(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        part: Range<usize>,
    ) -> io::Result<usize> {
        assert!(part.start <= part.end && part.end <= self.0.len());
        // SAFETY: `part` lies in the mapping, to which no reference exists.
        let count = unsafe {
            let start = self.0.as_mut_ptr().add(part.start);
            libc::pread(file.as_raw_fd(), start.cast(), part.len(), offset as libc::off_t)
        };
        usize::try_from(count).map_err(|_| io::Error::last_os_error())
    }

    /// Makes the first `length` bytes the start of a file in the kernel's cache.
    pub(crate) fn store(&self, notifier: &Notifier, ino: INodeNo, length: usize) -> io::Result<()> {
        // SAFETY: the bytes lie in the mapping, and fuser only passes their address on.
        let data = unsafe { std::slice::from_raw_parts(self.0.as_ptr(), length.min(self.0.len())) };
        notifier.store(ino, 0, data)
    }

    pub(crate) fn revoke(&self) -> io::Result<()> {
        self.protect(MprotectFlags::empty())
    }

    pub(crate) fn restore(&self) -> io::Result<()> {
        self.protect(MprotectFlags::READ | MprotectFlags::WRITE)
    }

    fn protect(&self, flags: MprotectFlags) -> io::Result<()> {
        // SAFETY: it is the whole of our own mapping, which this process never touches itself.
        Ok(unsafe { mprotect(self.0.as_mut_ptr().cast(), self.0.len(), flags) }?)
    }
}
