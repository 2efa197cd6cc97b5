//! File data straight to and from guest memory, which no Rust reference may point into.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use vm_memory::VolatileSlice;

/// `IOV_MAX`. The rest is left to a further call.
const MOST_PARTS: usize = 1024;

type Transfer = unsafe extern "C" fn(i32, *const libc::iovec, i32, libc::off_t) -> isize;

pub(crate) fn read(file: BorrowedFd<'_>, to: &[VolatileSlice<'_>], at: u64) -> io::Result<usize> {
    transfer(libc::preadv, file, to, at)
}

pub(crate) fn write(
    file: BorrowedFd<'_>,
    from: &[VolatileSlice<'_>],
    at: u64,
) -> io::Result<usize> {
    transfer(libc::pwritev, file, from, at)
}

fn transfer(
    call: Transfer,
    file: BorrowedFd<'_>,
    parts: &[VolatileSlice<'_>],
    at: u64,
) -> io::Result<usize> {
    let at = at.try_into().map_err(|_| rustix::io::Errno::INVAL)?;
    let guards: Vec<_> = parts.iter().take(MOST_PARTS).map(VolatileSlice::ptr_guard_mut).collect();
    let vectors: Vec<_> = guards
        .iter()
        .map(|guard| libc::iovec { iov_base: guard.as_ptr().cast(), iov_len: guard.len() })
        .collect();
    loop {
        // SAFETY: each vector is one slice of guest memory, which its guard keeps mapped.
        let count = unsafe { call(file.as_raw_fd(), vectors.as_ptr(), vectors.len() as i32, at) };
        match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}
