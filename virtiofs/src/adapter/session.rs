//! A session lasts from a guest's mount to its unmount, or to the next mount after a crash.

use fuse_backend_rs::abi::fuse_abi::{FsOptions, InitIn, InitOut, KERNEL_VERSION};
use plyfs_overlay::{Error, Result};
use rustix::io::Errno;

use super::Adapter;
use super::message::{LARGEST_DATA, Reply, Request};

/// The version that has `TMPFILE`.
const MINOR_VERSION: u32 = 37;
/// That of Linux 5.4, the first with virtiofs.
const OLDEST_MINOR_VERSION: u32 = 31;
const SETXATTR_EXT: u32 = 1 << 29;
const PAGE: usize = 4096;

pub(super) struct Session {
    /// Whether `SETXATTR` says if an ACL costs the file its setgid bit.
    pub(super) extended_setxattr: bool,
}

impl Adapter {
    pub(super) fn start_session(&self, request: &mut Request<'_>) -> Result<Reply> {
        let offer: InitIn = request.take()?;
        if offer.major != KERNEL_VERSION || offer.minor < OLDEST_MINOR_VERSION {
            let cause = format!(
                "the guest speaks FUSE {}.{}; plyfs needs Linux 5.4 or later",
                offer.major, offer.minor
            );
            return Err(Error::because(Errno::PROTO, cause));
        }
        // Never `ATOMIC_O_TRUNC`: it would put the truncation into the `open` that is not sent.
        let mut wanted = FsOptions::ASYNC_READ
            | FsOptions::ASYNC_DIO
            | FsOptions::BIG_WRITES
            | FsOptions::CACHE_SYMLINKS
            | FsOptions::DO_READDIRPLUS
            | FsOptions::DONT_MASK
            | FsOptions::HANDLE_KILLPRIV_V2
            | FsOptions::MAX_PAGES
            | FsOptions::PARALLEL_DIROPS;
        wanted.set(FsOptions::POSIX_ACL, self.acls);
        let flags = offer.flags & (wanted.bits() as u32 | SETXATTR_EXT);
        self.replace_session(Some(Session { extended_setxattr: flags & SETXATTR_EXT != 0 }));
        Ok(Reply::of(InitOut {
            major: KERNEL_VERSION,
            minor: MINOR_VERSION.min(offer.minor),
            max_readahead: offer.max_readahead,
            flags,
            max_background: 64,
            congestion_threshold: 48,
            max_write: LARGEST_DATA as u32,
            time_gran: 1,
            max_pages: (LARGEST_DATA / PAGE) as u16,
            ..InitOut::default()
        }))
    }

    /// A guest that unmounts or reboots does not say what it held.
    pub(super) fn replace_session(&self, next: Option<Session>) {
        let mut session = self.session.write();
        self.overlay.forget_all();
        *session = next;
    }
}
