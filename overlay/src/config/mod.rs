//! What to mount: the layers and the options, shared by every backend.

use std::path::PathBuf;

/// The layers and options of one overlay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The read-only layers, topmost first.
    pub lowers: Vec<PathBuf>,
    /// Layers that only hold the data of metacopy files (`::` in `lowerdir=`).
    pub data_lowers: Vec<PathBuf>,
    /// The writable layer. Without one the overlay is read-only.
    pub upper: Option<PathBuf>,
    /// Where changes are staged, on the upper's filesystem.
    pub work: Option<PathBuf>,
    /// Keep overlay attributes under `user.overlay.` even as real root.
    pub user_xattr: bool,
    /// `None` renames a lower directory by copying its subtree up.
    pub redirect_dir: Option<RedirectDir>,
    /// Keep the names of a hard-linked lower file together when it is copied up.
    pub index: bool,
    /// Copy up only metadata until the data changes.
    pub metacopy: bool,
    /// Never sync, and mark the work folder so that the upper is not trusted again.
    pub volatile: bool,
    /// The generic mount flags.
    pub flags: MountFlags,
}

/// Whether renamed lower directories are recorded as redirects, and whether those are followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedirectDir {
    /// Create and follow redirects.
    On,
    /// Follow redirects; renaming a lower directory fails with `EXDEV`.
    Follow,
    /// Refuse entries that have a redirect; renaming a lower directory fails with `EXDEV`.
    NoFollow,
    /// `Follow` or `NoFollow`, as the kernel's `redirect_always_follow` parameter says.
    Off,
}

/// The flags that any filesystem takes. `None` leaves the choice to the backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MountFlags {
    /// `ro`
    pub read_only: bool,
    /// `suid` or `nosuid`
    pub suid: Option<bool>,
    /// `dev` or `nodev`
    pub dev: Option<bool>,
    /// `noexec`
    pub no_exec: bool,
    /// `noatime`
    pub no_atime: bool,
    /// `sync`
    pub sync: bool,
    /// `dirsync`
    pub dir_sync: bool,
    /// `allow_other`: let other users in, also when mounting through `fusermount3`.
    pub allow_other: bool,
}
