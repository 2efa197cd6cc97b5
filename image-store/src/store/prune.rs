//! Freeing what no image, cached step, mount or pin needs.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use plyfs_erofs as erofs;
use serde::Serialize;

use crate::disk::{disk_space, sync_folder};
use crate::error::Context;
use crate::lock::{open_to_lock, try_lock};
use crate::oci::Digest;
use crate::store::index::{base_of, is_patch};
use crate::store::lazy::PARTIAL;
use crate::store::{INDEXES, LAYERS, LAZY, PACKED};
use crate::{CacheLimits, Store};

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
    /// How many cached steps it removed.
    pub steps: usize,
    /// How many cached steps stay.
    pub cached_steps: usize,
    /// The disk space that only those need.
    pub cache_bytes: u64,
}

impl Store {
    /// Removes the files that nothing needs. It waits for imports and exports to end.
    pub fn prune(&self) -> io::Result<Pruned> {
        self.prune_with(CacheLimits::default())
    }

    /// The same, after it has removed the cached steps beyond `limits`.
    pub fn prune_with(&self, limits: CacheLimits) -> io::Result<Pruned> {
        let mut pruned = Pruned::default();
        if !self.exists()? {
            return Ok(pruned);
        }
        let lock = self.lock_file()?;
        if !try_lock(&lock).at(&self.root)? {
            tracing::warn!("waiting for imports and exports to end");
            lock.lock().at(&self.root)?;
        }
        self.clear_scratch()?;
        let (images, pinned) = (self.images()?, self.pinned()?);
        let mut needed = HashSet::new();
        for (record, config) in &images {
            needed.extend(self.files_of(config, record.manifest)?);
        }
        self.prune_steps(limits, &mut needed, &mut pruned)?;
        self.prune_lazy(&mut needed, &mut pruned)?;
        let mut indexes = self.unneeded(INDEXES, &needed)?;
        // A patch that stays keeps its base.
        indexes.sort_by_key(|index| !is_patch(index));
        for index in indexes {
            if needed.contains(&index) {
                continue;
            }
            if pinned.contains(&index) || !self.remove_unless_mounted(&index, &mut pruned)? {
                pruned.in_use += 1;
                needed.extend(base_of(&index)?);
                let blobs = erofs::Image::open(&index)?.blobs()?;
                for id in blobs.iter().filter_map(|blob| Digest::from_hex(&blob.tag)) {
                    needed.extend(self.layer_paths(id).into_iter().chain(self.packed_files(id)?));
                }
            }
        }
        sync_folder(&self.root.join(INDEXES))?;
        self.prune_unpacked().at(&self.root)?;
        for file in [self.unneeded(PACKED, &needed)?, self.unneeded(LAYERS, &needed)?].concat() {
            pruned.layers += usize::from(file.extension() == Some("erofs".as_ref()));
            remove(&file, &mut pruned)?;
        }
        Ok(pruned)
    }

    /// A lazy index that is mounted keeps all that its mount may yet read.
    fn prune_lazy(&self, needed: &mut HashSet<PathBuf>, pruned: &mut Pruned) -> io::Result<()> {
        for path in self.unneeded(LAZY, needed)? {
            if let Some(manifest) = self.manifest_of_index(&path)
                && !self.remove_unless_mounted(&path, pruned)?
            {
                pruned.in_use += 1;
                needed.extend(self.files_of_plan(manifest)?);
            }
        }
        // The fetcher renames and removes files meanwhile.
        for file in self.unneeded(LAZY, needed)? {
            let is_layer = file.extension() == Some(PARTIAL.as_ref());
            pruned.layers += usize::from(remove(&file, pruned).if_there()?.is_some() && is_layer);
        }
        Ok(())
    }

    fn unneeded(&self, folder: &str, needed: &HashSet<PathBuf>) -> io::Result<Vec<PathBuf>> {
        let mut paths = self.files_in(folder)?;
        paths.retain(|path| !needed.contains(path));
        Ok(paths)
    }

    fn remove_unless_mounted(&self, index: &Path, pruned: &mut Pruned) -> io::Result<bool> {
        // A mount that opened it meanwhile gets its lock after this, and finds it unlinked.
        let file = open_to_lock(index, &mut File::options()).at(index)?;
        match try_lock(&file).at(index)? {
            true => remove(index, pruned).map(|()| true),
            false => Ok(false),
        }
    }
}

fn remove(path: &Path, pruned: &mut Pruned) -> io::Result<()> {
    pruned.bytes += disk_space(path)?;
    fs::remove_file(path).at(path)
}
