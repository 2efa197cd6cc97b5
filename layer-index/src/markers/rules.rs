//! Which markers count when layers are read.

use std::path::Path;

use plyfs_host::{Handle, Object};

use crate::{Device, Error, Namespace, Result};

/// How layers are read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Rules {
    /// Where the layers keep their markers.
    pub namespace: Namespace,
    /// Follow the redirects of renamed directories, rather than refuse those directories.
    pub follow_redirects: bool,
    /// Find the data of metadata-only copies, rather than refuse those files.
    pub metacopy: bool,
    /// Believe the owners that an unprivileged plyfs stored in attributes. A file's owner can
    /// write those, so a server with power over other users must not.
    pub stored_owners: bool,
    /// Also honour `.wh.` files and fuse-overlayfs's attributes, as container tools write them.
    pub oci_whiteouts: bool,
    /// Believe the owners, modes and types that container tools keep in attributes.
    pub stat_override: Option<StatOverride>,
    /// The filesystem and inode of each of [`Layers::hidden`](crate::Layers::hidden).
    pub(crate) hidden: Vec<(Device, u64)>,
}

impl Rules {
    /// Whether `dir` is one of those that are left out of the layers.
    #[doc(hidden)]
    pub fn hides(&self, dir: &crate::Metadata) -> bool {
        self.hidden.contains(&(dir.filesystem, dir.ino))
    }
}

/// The attribute in which a file's owner, mode and type are kept. Where one is in use, all are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatOverride {
    /// `security.fuseoverlayfs.override_stat`, which only root can write.
    Security,
    /// `user.containers.override_stat`
    Containers,
    /// `user.fuseoverlayfs.override_stat`
    Legacy,
}

impl StatOverride {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Security, Self::Containers, Self::Legacy];

    /// The one on the root of `layer`, which says that its files have it.
    #[doc(hidden)]
    pub fn announced_by(layer: &Path) -> Result<Option<Self>> {
        let keys = Handle::open_root(layer).and_then(|root| Object::Open(&root).xattr_names());
        let blame = |errno| Error::from(errno).during(format_args!("cannot open {layer:?}"));
        let keys = keys.map_err(blame)?;
        Ok(Self::ALL.into_iter().find(|kind| keys.iter().any(|key| key == kind.key())))
    }

    /// The attribute's name.
    pub fn key(self) -> &'static str {
        match self {
            Self::Security => "security.fuseoverlayfs.override_stat",
            Self::Containers => "user.containers.override_stat",
            Self::Legacy => "user.fuseoverlayfs.override_stat",
        }
    }
}
