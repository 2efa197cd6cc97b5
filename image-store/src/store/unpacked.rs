//! Images as plain folders, for kernel overlayfs where it cannot mount EROFS.
//!
//! A folder appears by one rename, and is shared by all later mounts. It is named after its index,
//! so it goes when that has gone.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use plyfs_host::{remove_tree, sys};
use plyfs_layer_index::{ImageFiles, Index, Layers, Rules};
use rustix::io::Errno;

use crate::Store;
use crate::disk::{exists, paths_in};
use crate::error::Context;
use crate::layer::unpack::{Owners, write_tree};
use crate::lock::FolderLock;
use crate::store::{INDEXES, UNPACKED};

const OWNED: &str = "owned";
const SQUASHED: &str = "squashed";
/// A tree that is being written or removed.
const PARTIAL: &str = "partial";
const DESCRIPTORS: usize = 64;

/// An image's tree in the store. It is not pruned while this is held.
pub struct Unpacked {
    /// The image's root.
    pub root: PathBuf,
    _image: Index,
}

impl Unpacked {
    /// Finds the tree of `image`, or calls `announce` and writes it.
    pub fn of(image: &ImageFiles, owners: Owners, announce: impl FnOnce()) -> io::Result<Self> {
        let (image, mut layers) = (&Store::finished(image)?, Layers::default());
        layers.image = Some(image.clone());
        let index = Index::open(&layers, Rules::default(), DESCRIPTORS)?;
        let store = image.blobs.parent().ok_or(ErrorKind::InvalidInput)?;
        let home = store.join(UNPACKED).join(image.index.file_name().unwrap_or_default());
        let root = home.join(if owners == Owners::Real { OWNED } else { SQUASHED });
        if !exists(&root)? {
            fs::create_dir_all(&home)?;
            // It holds setuid files and devices.
            fs::set_permissions(&home, Permissions::from_mode(0o700))?;
            let _lock = FolderLock::wait_for(&home)?;
            if !exists(&root)? {
                announce();
                let partial = home.join(PARTIAL);
                remove_tree(&partial)?;
                let written = write_tree(&index, &partial, owners)
                    .and_then(|()| sys::sync_filesystem(&home))
                    .and_then(|()| fs::rename(&partial, &root));
                written.or_else(|error| remove_tree(&partial).and(Err(error)))?;
            }
        }
        Ok(Self { root, _image: index })
    }
}

impl Store {
    /// Removes the trees whose index has gone, except under a kernel mount.
    pub(crate) fn prune_unpacked(&self) -> io::Result<()> {
        for home in paths_in(&self.root.join(UNPACKED))? {
            let name = home.file_name().unwrap_or_default();
            if exists(&self.root.join(INDEXES).join(name))? || is_mounted(name)? {
                continue;
            }
            // First out of sight, so that no mount takes half of it for the whole.
            for tree in [PARTIAL, OWNED, SQUASHED] {
                if fs::rename(home.join(tree), home.join(PARTIAL)).if_there()?.is_some() {
                    remove_tree(&home.join(PARTIAL))?;
                }
            }
            // A killed process leaves its lock.
            fs::remove_dir_all(home)?;
        }
        Ok(())
    }
}

/// A kernel mount has no process to hold a lock, but every mount table that has it names its layers.
fn is_mounted(name: &OsStr) -> io::Result<bool> {
    let name = format!("/{UNPACKED}/{}/", name.display());
    // Not a process, one that has ended, or one that is hidden from us.
    let no_table =
        [Errno::NOENT, Errno::NOTDIR, Errno::SRCH, Errno::INVAL, Errno::ACCESS, Errno::PERM];
    for path in paths_in("/proc".as_ref())?.iter().map(|process| process.join("mountinfo")) {
        match fs::read(&path) {
            Err(error) if Errno::from_io_error(&error).is_some_and(|it| no_table.contains(&it)) => {
            }
            Err(error) => return Err(error).at(&path),
            Ok(table) if String::from_utf8_lossy(&table).contains(&name) => return Ok(true),
            Ok(_) => {}
        }
    }
    Ok(false)
}
