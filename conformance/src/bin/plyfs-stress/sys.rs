//! Shared mappings.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::{io, ptr};

/// An access past the end of the file ends the process with `SIGBUS`, which fails the check.
pub(crate) struct Window {
    base: *mut u8,
    size: usize,
}

impl Window {
    pub(crate) fn onto(file: &File, size: usize, writable: bool) -> io::Result<Self> {
        let (fd, access) =
            (file.as_raw_fd(), libc::PROT_READ | (writable as i32 * libc::PROT_WRITE));
        // SAFETY: the kernel chooses the address, so no memory in use is replaced.
        match unsafe { libc::mmap(ptr::null_mut(), size, access, libc::MAP_SHARED, fd, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            base => Ok(Self { base: base.cast(), size }),
        }
    }

    pub(crate) fn load(&self, offset: usize, buffer: &mut [u8]) {
        assert!(offset + buffer.len() <= self.size);
        // SAFETY: the range is mapped, and no reference points into the mapping.
        unsafe { self.base.add(offset).copy_to(buffer.as_mut_ptr(), buffer.len()) }
    }

    pub(crate) fn store(&self, offset: usize, data: &[u8]) {
        assert!(offset + data.len() <= self.size);
        // SAFETY: as for `load`. A mapping that is not writable faults.
        unsafe { self.base.add(offset).copy_from(data.as_ptr(), data.len()) }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing uses it any more.
        unsafe { libc::munmap(self.base.cast(), self.size) };
    }
}
