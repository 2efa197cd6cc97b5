//! Freeing what no image, mount or pin needs.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plyfs_layer_index::erofs;
use serde::Serialize;

use crate::catalog::{digest_in_name, disk_space};
use crate::digest::Digest;
use crate::store::{INDEXES, LAYERS, PINS, SCRATCH};
use crate::support::{Context, paths_in, refuse, replace_with, sync_folder};
use crate::{Image, Store, unpacked};

/// What [`Store::prune`] did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// How many layers it removed.
    pub layers: usize,
    /// The disk space that it freed.
    pub bytes: u64,
    /// How many images without a name stay, because they are mounted or pinned.
    pub in_use: usize,
}

impl Store {
    /// Keeps the files of `image` for as long as `holder` exists, which it must already do.
    /// A holder pins one image: the last.
    pub fn pin(&self, image: &Image, holder: &Path) -> io::Result<()> {
        let _lock = self.lock_to_add()?;
        let name = &image.files.name;
        fs::metadata(&image.files.index)
            .about(format_args!("the image {name} was just removed"))?;
        let holder = holder.canonicalize().at(holder)?;
        let holder = holder.as_os_str().as_bytes();
        let pin = [image.chain.hex().as_bytes(), b"\n", holder].concat();
        let path = self.root.join(PINS).join(Digest::of(holder).hex());
        replace_with(&path, &pin, &self.root.join(SCRATCH))
    }

    /// Removes the files that nothing needs. It waits for imports and exports to end.
    pub fn prune(&self) -> io::Result<Pruned> {
        let mut pruned = Pruned::default();
        if !self.exists()? {
            return Ok(pruned);
        }
        let lock = self.lock_file()?;
        if lock.try_lock().is_err() {
            tracing::warn!("waiting for imports and exports to end");
            lock.lock().at(&self.root)?;
        }
        self.clear_scratch()?;
        let (images, pinned) = (self.images()?, self.pinned()?);
        let mut needed: HashSet<_> =
            images.iter().flat_map(|(record, config)| self.files_of(record, config)).collect();
        for index in self.unneeded(INDEXES, &needed)? {
            if pinned.contains(&index) || !self.remove_unless_mounted(&index, &mut pruned)? {
                pruned.in_use += 1;
                let blobs = erofs::Image::open(&index)?.blobs()?;
                let layers = blobs.iter().filter_map(|blob| Digest::from_hex(&blob.tag));
                needed.extend(layers.flat_map(|diff_id| self.layer_paths(diff_id)));
            }
        }
        sync_folder(&self.root.join(INDEXES))?;
        unpacked::prune(&self.root, &self.root.join(INDEXES)).at(&self.root)?;
        for file in self.unneeded(LAYERS, &needed)? {
            pruned.layers += usize::from(file.extension() == Some("erofs".as_ref()));
            remove(&file, &mut pruned)?;
        }
        Ok(pruned)
    }

    fn unneeded(&self, folder: &str, needed: &HashSet<PathBuf>) -> io::Result<Vec<PathBuf>> {
        let mut paths = paths_in(&self.root.join(folder))?;
        paths.retain(|path| digest_in_name(path).is_some() && !needed.contains(path));
        Ok(paths)
    }

    fn remove_unless_mounted(&self, index: &Path, pruned: &mut Pruned) -> io::Result<bool> {
        // A mount that opened it meanwhile gets its lock after this, and finds it unlinked.
        let file = File::open(index).at(index)?;
        match file.try_lock() {
            Ok(()) => remove(index, pruned).map(|()| true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error).at(index),
        }
    }

    /// The pinned indexes. Pins whose holders are gone go too.
    fn pinned(&self) -> io::Result<HashSet<PathBuf>> {
        let mut indexes = HashSet::new();
        for path in self.unneeded(PINS, &HashSet::new())? {
            let pin = fs::read(&path).at(&path)?;
            let chain = pin.get(..64).and_then(|hex| Digest::from_hex(str::from_utf8(hex).ok()?));
            let (chain, holder) = chain.zip(pin.get(65..)).ok_or_else(|| {
                refuse(format_args!("the pin {path:?} is damaged; delete it to go on"))
            })?;
            match fs::metadata(OsStr::from_bytes(holder)).map_err(|error| error.kind()) {
                Err(ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                    fs::remove_file(&path).at(&path)?
                }
                _ => drop(indexes.insert(self.index_path(chain))),
            }
        }
        Ok(indexes)
    }
}

fn remove(path: &Path, pruned: &mut Pruned) -> io::Result<()> {
    pruned.bytes += disk_space(path)?;
    fs::remove_file(path).at(path)
}
