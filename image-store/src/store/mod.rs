//! The store and what can be done with it. Here are its folder, its version and its lock.
//!
//! A file is synced before it gets its name, and is named only after all that it refers to: layers,
//! then the index, then the image. Pruning goes the other way.

pub(crate) mod catalog;
pub(crate) mod commit;
mod compare;
pub(crate) mod export;
pub(crate) mod import;
pub(crate) mod index;
pub(crate) mod inspect;
pub(crate) mod lazy;
mod packed;
pub(crate) mod pins;
pub(crate) mod prune;
#[cfg(feature = "registry")]
pub(crate) mod pull;
#[cfg(feature = "registry")]
pub(crate) mod push;
pub(crate) mod reads;
pub(crate) mod staging;
pub(crate) mod step_key;
pub(crate) mod steps;
pub(crate) mod unpacked;
pub(crate) mod verify;

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use crate::disk::{
    exists, is_folder, is_vacant, paths_in, replace_with, sync_folder, sync_parent, variable,
    with_home,
};
use crate::error::{Context, refuse};
use crate::lock::try_lock;
use crate::oci::Digest;

const VERSION: u32 = 1;
const VERSION_FILE: &str = "version";
const LOCK_FILE: &str = "lock";
const SIGNATURE: &str = "plyfs store ";

pub(crate) const LAYERS: &str = "layers";
pub(crate) const INDEXES: &str = "indexes";
pub(crate) const IMAGES: &str = "images";
pub(crate) const LAZY: &str = "lazy";
pub(crate) const PACKED: &str = "packed";
pub(crate) const STEPS: &str = "steps";
pub(crate) const PINS: &str = "pins";
pub(crate) const UNPACKED: &str = "unpacked";
pub(crate) const SCRATCH: &str = "tmp";

/// A folder of images that share their layers. Any number of processes may use it at once.
#[derive(Clone, Debug)]
pub struct Store {
    pub(crate) root: PathBuf,
}

impl Store {
    /// Opens the store in `folder`, or else in `$PLYFS_STORE`, or else in the user's data folder.
    /// A missing store is empty, and is created by the first import.
    pub fn open(folder: Option<&Path>) -> io::Result<Self> {
        let folder = folder.map(Path::to_owned).or_else(usual_folder).ok_or_else(|| {
            refuse("there is no home folder for the image store; give --store or set PLYFS_STORE")
        })?;
        // A store that is in a folder named `~` stays where it is.
        let is_literal = folder.starts_with("~") && exists(&folder.join(VERSION_FILE))?;
        let folder = if is_literal { folder } else { with_home(&folder)? };
        let store = Self { root: std::path::absolute(&folder).at(&folder)? };
        store.exists()?;
        Ok(store)
    }

    /// Its folder, as an absolute path.
    pub fn path(&self) -> &Path {
        &self.root
    }

    pub(crate) fn exists(&self) -> io::Result<bool> {
        // In this order, because another process may be creating it, and writes the version first.
        let (root, vacant) = (&self.root, is_vacant(&self.root)?);
        let text = fs::read(root.join(VERSION_FILE)).if_there().at(root)?.unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        match text.strip_prefix(SIGNATURE).and_then(|version| version.trim().parse().ok()) {
            Some(VERSION) => Ok(true),
            Some(version @ VERSION..) => Err(refuse(format_args!(
                "the store {root:?} has version {version}, and this plyfs knows only version \
                 {VERSION}; use a newer plyfs, or another --store"
            ))),
            None if vacant => Ok(false),
            _ => Err(refuse(format_args!(
                "{root:?} is not an image store, and not empty; give another --store"
            ))),
        }
    }

    fn create(&self) -> io::Result<()> {
        let root = &self.root;
        if !self.exists()? {
            make_private(root)?;
            let version = format!("{SIGNATURE}{VERSION}\n");
            replace_with(&root.join(VERSION_FILE), version.as_bytes(), root)?;
            sync_parent(root)?;
        }
        for folder in [LAYERS, INDEXES, IMAGES, PINS, SCRATCH].map(|name| root.join(name)) {
            make_private(&folder)?;
        }
        sync_folder(root)
    }

    /// One of the folders that a store gets only when it first needs them.
    pub(crate) fn folder(&self, name: &str) -> io::Result<PathBuf> {
        let folder = self.root.join(name);
        if !exists(&folder)? {
            make_private(&folder).and_then(|()| sync_folder(&self.root))?;
        }
        Ok(folder)
    }

    /// Where `plyfs snapshotter` keeps its snapshots. Nothing else in the store looks into it.
    pub fn snapshots_folder(&self) -> io::Result<PathBuf> {
        self.create().and_then(|()| self.folder("snapshots"))
    }

    /// A folder for blobs on their way out. A store that cannot be written can still be pushed from.
    #[cfg(feature = "registry")]
    pub(crate) fn scratch(&self) -> io::Result<tempfile::TempDir> {
        use crate::disk::private_folder_in;
        private_folder_in(&self.root.join(SCRATCH)).or_else(|_| private_folder_in(&env::temp_dir()))
    }

    /// Keeps pruning away until the result is dropped.
    pub(crate) fn lock_to_read(&self) -> io::Result<Option<File>> {
        let lock = File::open(self.root.join(LOCK_FILE)).if_there().at(&self.root)?;
        lock.iter().try_for_each(File::lock_shared).at(&self.root)?;
        Ok(lock)
    }

    /// The same, for adding to the store.
    pub(crate) fn lock_to_add(&self) -> io::Result<File> {
        let lock = self.lock_file()?;
        if try_lock(&lock).at(&self.root)? {
            self.clear_scratch()?;
            lock.unlock()?;
        }
        lock.lock_shared().at(&self.root)?;
        Ok(lock)
    }

    /// Not locked yet.
    pub(crate) fn lock_file(&self) -> io::Result<File> {
        self.create()?;
        let path = self.root.join(LOCK_FILE);
        File::options().read(true).append(true).create(true).open(&path).at(&path)
    }

    /// Removes what killed processes left. It needs the lock, exclusively.
    pub(crate) fn clear_scratch(&self) -> io::Result<()> {
        paths_in(&self.root.join(SCRATCH))?.iter().try_for_each(|path| {
            if is_folder(path)? { fs::remove_dir_all(path) } else { fs::remove_file(path) }.at(path)
        })
    }

    /// The store's own files in one of its folders.
    pub(crate) fn files_in(&self, folder: &str) -> io::Result<Vec<PathBuf>> {
        let mut paths = paths_in(&self.root.join(folder))?;
        paths.retain(|path| Digest::in_name(path).is_some());
        Ok(paths)
    }

    /// A layer's blob and recipe.
    pub(crate) fn layer_paths(&self, diff_id: Digest) -> [PathBuf; 2] {
        ["erofs", "recipe"].map(|kind| self.root.join(format!("{LAYERS}/{}.{kind}", diff_id.hex())))
    }

    /// That of a whole index.
    pub(crate) fn index_path(&self, chain: Digest) -> PathBuf {
        self.root.join(format!("{INDEXES}/{}.erofs", chain.hex()))
    }
}

/// Whoever can read a layer can read each file in it, whatever that file's mode. The store's root
/// may be an open folder that was there before.
fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).at(folder)
}

fn usual_folder() -> Option<PathBuf> {
    const DATA: &str =
        if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/share" };
    variable("PLYFS_STORE").or_else(|| {
        let data = variable("XDG_DATA_HOME").filter(|folder| folder.is_absolute());
        Some(data.or_else(|| Some(env::home_dir()?.join(DATA)))?.join("plyfs"))
    })
}
