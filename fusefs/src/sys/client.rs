//! What differs between the portable mode's clients: NFS, macFUSE, and Linux's FUSE in tests.

use std::time::Duration;

use fuser::{FopenFlags, MountOption};

const IS_MACOS: bool = cfg!(target_os = "macos");
pub(crate) const IS_NFS: bool = cfg!(feature = "nfs-on-linux") || IS_MACOS && cfg!(feature = "nfs");

/// macFUSE cannot be told of a change, and NFS has this time of its own. On Linux, a cached name
/// would let a caller past a directory that the server has not checked for them.
pub(crate) const PORTABLE_TTL: Duration =
    if IS_MACOS || IS_NFS { Duration::from_secs(1) } else { Duration::ZERO };
pub(crate) const PORTABLE_NOTIFIES: bool = IS_NFS;

pub(crate) const OPENED: FopenFlags = match (IS_NFS, IS_MACOS) {
    // NFS compares a file's times and size to see whether its cache holds.
    (true, _) => FopenFlags::FOPEN_KEEP_CACHE,
    (_, true) => FopenFlags::empty(),
    // `FOPEN_CACHE_DIR`: a listing is cached while it is open, as NFS caches it.
    _ => FopenFlags::from_bits_retain(1 << 3),
};

/// Besides those that fuser gives `mount_nfs`.
pub(super) fn nfs_options() -> Vec<MountOption> {
    vec![
        // The name is how a mount is known in the mount table, so it is always the same.
        MountOption::FSName("plyfs".into()),
        MountOption::AutoUnmount,
        // The server never calls back, and the kernel would listen for that on a TCP port.
        MountOption::CUSTOM("nocallback".into()),
    ]
}
