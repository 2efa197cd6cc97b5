//! Why kernel overlayfs was not mounted.

use std::io;
use std::path::PathBuf;

/// A failure to mount kernel overlayfs. No mount is left behind.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant and fields")]
pub enum Error {
    #[error("this kernel has no overlayfs; load it with `modprobe overlay`")]
    NoDriver,
    #[error("kernel overlayfs needs Linux; use the fuse backend, which is the default")]
    NeedsLinux,
    #[error(
        "mounting kernel overlayfs needs root or a user namespace; use `plyfs run`, or work \
         inside `unshare --map-root-user --mount`"
    )]
    NotPermitted,
    #[error("kernel overlayfs cannot honour {option}: {reason}; use the fuse backend")]
    Unsupported { option: String, reason: &'static str },
    #[error("kernel overlayfs refused the mount: {cause}; {details}")]
    Refused { cause: io::Error, details: String },
    #[error("{path:?} is already in use by {user}; unmount that first, or use another folder")]
    InUse { path: PathBuf, user: String },
    #[error(
        "upper layer {0:?} cannot hold extended attributes; put it on ext4, xfs, btrfs or tmpfs"
    )]
    NoXattrs(PathBuf),
    #[error(
        "an earlier volatile mount may have left the upper incomplete; discard the upper or, if \
         the machine has not crashed since, remove {0:?}"
    )]
    Volatile(PathBuf),
    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

impl Error {
    /// Whether the layers are at fault, so that no other backend would do better.
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Self::InUse { .. } | Self::NoXattrs(_) | Self::Volatile(_))
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn io<E: Into<io::Error>>(
        action: &'static str,
        path: &std::path::Path,
    ) -> impl Fn(E) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause: cause.into() }
    }
}
