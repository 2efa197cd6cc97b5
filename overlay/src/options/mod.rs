//! What to mount: the layers and the options, shared by every backend.

mod check;
mod client_ids;
mod containers;
mod error;
mod id_map;
mod parse;
mod policy;
mod sys;
#[cfg(test)]
mod tests;
mod work_folder;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use plyfs_layer_index::{ImageFiles, Layers, StatOverride};

pub use self::client_ids::ClientIds;
pub(crate) use self::client_ids::User;
pub use self::error::{ConfigError, Role};
#[cfg(test)]
pub(crate) use self::id_map::Ids;
pub use self::id_map::{IdMap, IdRange};
pub(crate) use self::policy::{DirRename, Policy, rules_for};
pub use self::sys::is_real_root;
use self::work_folder::volatile_marker;
pub(crate) use self::work_folder::{INCOMPATIBLE, VOLATILE, WORK, feature_marker, staging_folder};

/// The layers and options of one overlay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The read-only layers, topmost first.
    pub lowers: Vec<PathBuf>,
    /// Former uppers, topmost first, which lie between the upper and the lowers and count among the
    /// changes. Each is a folder as for [`Config::writing_to`].
    #[doc(hidden)]
    pub sealed: Vec<PathBuf>,
    /// Keep the contents that a small lower file had when the view took it, for a later merge.
    #[doc(hidden)]
    pub keeps_originals: bool,
    /// An imported image under the folders.
    pub image: Option<ImageFiles>,
    /// The image that `image=` names, which the caller looks up in a store.
    pub image_name: Option<String>,
    /// That store, if not the user's own (`store=`).
    pub store: Option<PathBuf>,
    /// Layers that only hold the data of metacopy files (`::` in `lowerdir=`).
    pub data_lowers: Vec<PathBuf>,
    /// The writable layer. Without one the overlay is read-only.
    pub upper: Option<PathBuf>,
    /// Let [`Config::checked`] accept a missing upper, which the caller then creates.
    pub create_upper: bool,
    /// Let [`Config::checked`] accept folders inside a lower, as when a container's storage lies in
    /// the home folder that it overlays.
    pub nested_layers: bool,
    /// Show what is mounted inside the lower folders. The upper and work folder may then lie in
    /// a lower, and are left out of it.
    pub crosses_mounts: bool,
    /// Follow the changes that are made to the lower folders while they are in use.
    pub live_lowers: bool,
    /// Further folders to leave out of the lowers.
    pub hidden: Vec<PathBuf>,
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
    /// The changes will never be applied, so what the view takes is not recorded.
    pub discards: bool,
    /// Never sync, and leave no mark (`fsync=0`).
    pub no_sync: bool,
    /// Let the kernel gather writes to a FUSE mount, until the file is closed or synced.
    pub writeback: bool,
    /// Honour `.wh.` files and fuse-overlayfs's attributes in the layers.
    pub oci_whiteouts: bool,
    /// Keep owners, modes and types that the server cannot set in this attribute. With
    /// `oci_whiteouts`, [`Config::checked`] finds it on the layers' roots.
    pub stat_override: Option<StatOverride>,
    /// How owners are shown.
    pub users: IdMap,
    /// How groups are shown.
    pub groups: IdMap,
    /// Which owners and groups the client can name.
    pub client_ids: ClientIds,
    /// Give every directory a link count of 1.
    pub static_nlink: bool,
    /// Neither show nor take ACLs.
    pub no_acl: bool,
    /// Neither show nor take any extended attribute.
    pub no_xattrs: bool,
    /// Keep inode numbers within 32 bits.
    pub ino_32_bits: bool,
    /// How long a client may cache names and attributes. `None` is for ever.
    pub cache_timeout: Option<Duration>,
    /// `context` and its kin, by name. [`Config::checked`] drops them where they cannot apply.
    pub selinux_labels: BTreeMap<&'static str, String>,
    /// What the mount table shows as the source, if not `plyfs`.
    pub source: Option<String>,
    /// Options that ask nothing new of the engine, such as `xino=on`, as name and value.
    /// The kernel backend passes them on.
    pub kernel_options: BTreeMap<&'static str, &'static str>,
    /// The generic mount flags.
    pub flags: MountFlags,
}

impl Config {
    pub(crate) fn layers(&self) -> Layers {
        let mut layers = Layers::default();
        (layers.folders, layers.data) = (self.lowers.clone(), self.data_lowers.clone());
        (layers.image, layers.crosses_mounts) = (self.image.clone(), self.crosses_mounts);
        layers.live = self.live_lowers;
        layers.sealed = self.sealed.iter().map(|home| upper_in(home)).collect();
        let own = self.upper.iter().chain(&self.work).filter(|_| self.crosses_mounts);
        layers.hidden = self.hidden.iter().chain(own).cloned().collect();
        layers
    }

    /// The same lowers under an upper and a work folder that lie in `home`, with nothing sealed.
    #[doc(hidden)]
    pub fn writing_to(&self, home: &Path) -> Self {
        let (upper, work) = (Some(upper_in(home)), Some(work_in(home)));
        Self { upper, work, sealed: Vec::new(), hidden: self.layers().hidden, ..self.clone() }
    }

    /// The overlay that holds what `plyfs run` changed outside the top lower of this
    /// [checked](Self::checked) configuration. Its folders lie in the work folder, if they exist.
    pub fn outside(&self) -> Option<Self> {
        let home = self.work.as_ref()?.join("outside");
        Some(Self {
            lowers: vec!["/".into()],
            upper: Some(home.join("upper")),
            work: Some(home.join("work")),
            create_upper: true,
            crosses_mounts: true,
            hidden: self.hidden.iter().chain(&self.upper).chain(&self.work).cloned().collect(),
            live_lowers: self.live_lowers,
            client_ids: self.client_ids,
            user_xattr: self.user_xattr,
            // This overlay's own marker stands for both.
            no_sync: self.no_sync || self.volatile,
            discards: self.discards,
            ..Self::default()
        })
    }

    /// The folder that a `volatile` mount creates, and that makes later mounts refuse the upper.
    pub fn volatile_marker(&self) -> Option<PathBuf> {
        self.work.as_deref().map(volatile_marker)
    }
}

pub(crate) fn upper_in(home: &Path) -> PathBuf {
    home.join("upper")
}

pub(crate) fn work_in(home: &Path) -> PathBuf {
    home.join("work")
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

impl RedirectDir {
    /// The value as written after `redirect_dir=`.
    pub fn name(self) -> &'static str {
        match self {
            Self::On => "on",
            Self::Follow => "follow",
            Self::NoFollow => "nofollow",
            Self::Off => "off",
        }
    }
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
    /// `strictatime`
    pub strict_atime: bool,
    /// `nodiratime`
    pub no_dir_atime: bool,
    /// `lazytime`
    pub lazy_time: bool,
    /// `sync`
    pub sync: bool,
    /// `dirsync`
    pub dir_sync: bool,
    /// `allow_other`: let other users in, also when mounting through `fusermount3`.
    pub allow_other: bool,
}
