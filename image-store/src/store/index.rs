//! The two forms of an image's index.
//!
//! A whole index takes time and space by the image's size. So a small commit on a large image
//! writes a patch on a whole one, with all that has changed since that. A patch that has grown
//! large gives way to a whole index again.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use plyfs_erofs::{self as erofs, BLOCK_SIZE, Touch};
use plyfs_layer_index::ImageFiles;
use tempfile::TempPath;

use crate::Store;
use crate::disk::{exists, sync_folder, temporary_in};
use crate::error::refuse;
use crate::layer::merge::{Merge, if_sound};
use crate::oci::Digest;
use crate::store::staging::{StagedLayer, place};
use crate::store::{INDEXES, SCRATCH};

const PATCH: &str = "patch";
/// An index below this size is written whole as fast as it is patched.
const SMALLEST_BASE: u64 = 64 << 10;
/// Without its list of layers. Each later commit writes it again.
const LARGEST_PATCH: u64 = 256 << 10;
const BYTES_OF_A_LISTED_LAYER: u64 = 128;
/// No more inodes fit in the largest patch.
const MOST_PATHS: usize = 4096;

impl Store {
    /// The whole index of those layers, unless there is only a patch.
    pub(crate) fn index_of(&self, chain: Digest) -> io::Result<PathBuf> {
        let whole = self.index_path(chain);
        let patch = whole.with_extension(PATCH);
        Ok(if !exists(&whole)? && exists(&patch)? { patch } else { whole })
    }

    /// Merges stored layers anew, bottom first, with no help from an index.
    pub(super) fn merge_of(&self, diff_ids: &[Digest]) -> io::Result<Merge> {
        let mut merge = Merge::default();
        diff_ids.iter().try_for_each(|&id| merge.add(id, &self.layer_paths(id)))?;
        Ok(merge)
    }

    /// `image` with a whole index, as the kernel needs. That is written if the store lacks it.
    pub fn with_whole_index(image: &ImageFiles) -> io::Result<ImageFiles> {
        let image = &Self::finished(image)?;
        let mut whole = image.clone();
        whole.index.set_extension("erofs");
        if is_patch(&image.index) && !exists(&whole.index)? {
            let store = Self::open(image.blobs.parent())?;
            let _lock = store.lock_to_add()?;
            let file = temporary_in(&store.root.join(SCRATCH))?;
            write_whole(&image.index, file.as_file())?;
            file.as_file().sync_all()?;
            place(file.into_temp_path(), &whole.index)?;
            sync_folder(&store.root.join(INDEXES))?;
        }
        Ok(whole)
    }
}

pub(crate) fn is_patch(index: &Path) -> bool {
    index.extension() == Some(PATCH.as_ref())
}

/// The index that `index` is a patch on, if it is one and is sound.
pub(crate) fn base_of(index: &Path) -> io::Result<Option<PathBuf>> {
    let opened = is_patch(index).then(|| if_sound(erofs::Image::open(index))).transpose()?;
    Ok(opened.flatten().and_then(|patch| Some(patch.base()?.path().into())))
}

pub(crate) fn write_whole(index: &Path, to: &File) -> io::Result<()> {
    let unfit =
        || refuse(format_args!("{index:?} is missing or damaged; run `plyfs check --repair`"));
    Merge::read(index)?.ok_or_else(unfit)?.write(to)
}

/// The patch for `layer`, which touches `paths`, on the image of the index `parent`. It is to be
/// named as `whole` would be. `None` if a whole index is the better, or the only way.
pub(crate) fn write_patch(
    parent: &Path,
    (layer, paths): (&StagedLayer, &[(PathBuf, Touch)]),
    whole: &Path,
    scratch: &Path,
) -> io::Result<Option<(TempPath, PathBuf)>> {
    let Some(parent) = if_sound(erofs::Image::open(parent))? else { return Ok(None) };
    // A whole one that is there is damaged, and would be taken first.
    if paths.len() > MOST_PATHS
        || parent.base().unwrap_or(&parent).size() < SMALLEST_BASE
        || exists(whole)?
    {
        return Ok(None);
    }
    let paths = paths.iter().map(|(path, touch)| (path.as_path(), *touch));
    let Some(tree) = if_sound(parent.to_patch(paths))?.flatten() else { return Ok(None) };
    let (mut merge, file) = (Merge { tree, blobs: parent.blobs()? }, temporary_in(scratch)?);
    merge.add(layer.diff_id, &layer.paths())?;
    let size =
        u64::from(parent.write_patch(&merge.tree, &merge.blobs, file.as_file())?) * BLOCK_SIZE;
    if size > LARGEST_PATCH + BYTES_OF_A_LISTED_LAYER * merge.blobs.len() as u64 {
        return Ok(None);
    }
    file.as_file().sync_all()?;
    Ok(Some((file.into_temp_path(), whole.with_extension(PATCH))))
}
