//! The system calls that need `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::thread::UnshareFlags;

fn checked(status: isize) -> Result<usize> {
    usize::try_from(status)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Moves the process into new namespaces.
pub(crate) fn unshare(namespaces: UnshareFlags) -> Result<()> {
    assert!(!namespaces.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table can invalidate what other threads own.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }
}

/// Sets a file's size without opening it.
pub(crate) fn truncate(path: &[u8], size: u64) -> Result<()> {
    let path = std::ffi::CString::new(path).map_err(|_| Errno::INVAL)?;
    // SAFETY: `path` is a C string that outlives the call.
    checked(unsafe { libc::truncate(path.as_ptr(), size as libc::off_t) } as isize).map(drop)
}

/// Takes or drops a byte-range lock without waiting. `command` is an `F_*SETLK`.
pub(crate) fn lock_range(fd: BorrowedFd, command: i32, kind: i32, range: [i64; 2]) -> Result<()> {
    // SAFETY: `flock` is plain integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as _;
    [lock.l_start, lock.l_len] = range;
    // SAFETY: the descriptor is open and `lock` outlives the call.
    checked(unsafe { libc::fcntl(fd.as_raw_fd(), command, &lock) } as isize).map(drop)
}

/// A mapped file. Bytes pass through a pipe, so that a bad page is `EFAULT` rather than `SIGBUS`.
pub(crate) struct Mapping {
    start: *mut libc::c_void,
    length: usize,
}

impl Mapping {
    /// No more than a pipe is sure to hold.
    const LONGEST_ACCESS: usize = 4096;

    pub(crate) fn new(fd: BorrowedFd, length: usize, shared: bool, write: bool) -> Result<Self> {
        let protection = libc::PROT_READ | if write { libc::PROT_WRITE } else { 0 };
        let flags = if shared { libc::MAP_SHARED } else { libc::MAP_PRIVATE };
        let anywhere = std::ptr::null_mut();
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe { libc::mmap(anywhere, length, protection, flags, fd.as_raw_fd(), 0) };
        checked(if start == libc::MAP_FAILED { -1 } else { 0 })?;
        Ok(Self { start, length })
    }

    fn address(&self, offset: usize, length: usize) -> Result<*mut libc::c_void> {
        if length > Self::LONGEST_ACCESS || offset.saturating_add(length) > self.length {
            return Err(Errno::RANGE);
        }
        Ok(self.start.wrapping_byte_add(offset))
    }

    pub(crate) fn peek(&self, offset: usize, length: usize) -> Result<Vec<u8>> {
        let address = self.address(offset, length)?;
        let (reader, writer) = rustix::pipe::pipe()?;
        // SAFETY: the range lies inside the mapping, and only the kernel touches it.
        let sent = checked(unsafe { libc::write(writer.as_raw_fd(), address, length) })?;
        let mut bytes = vec![0; sent];
        rustix::io::read(reader, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn poke(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.address(offset, bytes.len())?;
        let (reader, writer) = rustix::pipe::pipe()?;
        rustix::io::write(writer, bytes)?;
        // SAFETY: the range lies inside the mapping, to which no Rust reference exists.
        checked(unsafe { libc::read(reader.as_raw_fd(), address, bytes.len()) }).map(drop)
    }

    pub(crate) fn sync(&self) -> Result<()> {
        // SAFETY: the range is exactly this mapping.
        checked(unsafe { libc::msync(self.start, self.length, libc::MS_SYNC) } as isize).map(drop)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is exactly this mapping, and nothing refers to it any more.
        unsafe { libc::munmap(self.start, self.length) };
    }
}
