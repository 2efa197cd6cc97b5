//! A session lasts from a guest's mount to its unmount, or to the next mount after a crash.

use plyfs_fusefs::protocol::{Bytes, LARGEST_DATA, MOST_IN_BACKGROUND, Reply};
use plyfs_overlay::{Error, Result};
use rustix::io::Errno;
use vm_memory::ByteValued;

use super::abi::{InitIn, InitOut, MAJOR_VERSION};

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

impl Session {
    /// Agrees on those of the `wanted` capabilities that the guest offers.
    pub(super) fn start(offer: InitIn, wanted: u32) -> Result<(Self, Reply)> {
        if offer.major != MAJOR_VERSION || offer.minor < OLDEST_MINOR_VERSION {
            let cause = format!(
                "the guest speaks FUSE {}.{}; plyfs needs Linux 5.4 or later",
                offer.major, offer.minor
            );
            return Err(Error::because(Errno::PROTO, cause));
        }
        let agreed = InitOut {
            major: MAJOR_VERSION,
            minor: MINOR_VERSION.min(offer.minor),
            max_readahead: offer.max_readahead,
            flags: offer.flags & (wanted | SETXATTR_EXT),
            max_background: MOST_IN_BACKGROUND,
            congestion_threshold: MOST_IN_BACKGROUND / 4 * 3,
            max_write: LARGEST_DATA as u32,
            time_gran: 1,
            max_pages: (LARGEST_DATA / PAGE) as u16,
            ..InitOut::default()
        };
        let session = Self { extended_setxattr: agreed.flags & SETXATTR_EXT != 0 };
        Ok((session, Reply::Bytes(Bytes(agreed.as_slice().into()))))
    }
}
