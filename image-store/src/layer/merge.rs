//! An image's index: its layers, merged into one tree.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use plyfs_erofs::{self as erofs, BLOCK_SIZE, Blob, MOST_BLOBS, Tree};
use rustix::io::Errno;

use crate::error::{Context, refuse};
use crate::layer;
use crate::oci::Digest;

#[derive(Default)]
pub(crate) struct Merge {
    pub(crate) tree: Tree,
    pub(crate) blobs: Vec<Blob>,
}

impl Merge {
    /// Goes on from a stored index, if that is sound.
    pub(crate) fn read(index: &Path) -> io::Result<Option<Self>> {
        let read = |index: erofs::Image| Ok(Self { tree: index.to_tree()?, blobs: index.blobs()? });
        if_sound(erofs::Image::open(index).and_then(read))
    }

    /// Puts a layer on top.
    pub(crate) fn add(&mut self, diff_id: Digest, [blob, recipe]: &[PathBuf; 2]) -> io::Result<()> {
        let device = self.device(diff_id, || Ok(fs::metadata(blob).at(blob)?.len()))?;
        layer::apply(&mut self.tree, &File::open(recipe).at(recipe)?, device)
    }

    /// The device of the blob `name`, which is added with its `size` if it is new.
    pub(crate) fn device(
        &mut self,
        name: Digest,
        size: impl FnOnce() -> io::Result<u64>,
    ) -> io::Result<u16> {
        let tag = name.hex();
        let slot = self.blobs.iter().position(|blob| blob.tag == tag).unwrap_or(self.blobs.len());
        if slot == self.blobs.len() {
            self.blobs.push(Blob { tag, blocks: (size()? / BLOCK_SIZE) as u32 });
        }
        u16::try_from(slot + 1)
            .map_err(|_| refuse(format_args!("plyfs takes at most {MOST_BLOBS} layers")))
    }

    pub(crate) fn write(&self, index: &File) -> io::Result<()> {
        erofs::write(&self.tree, &self.blobs, index, 1)?;
        Ok(())
    }
}

/// `None` if a stored EROFS file is missing or damaged, which writing it anew puts right. Any other
/// failure says nothing about the file.
pub(crate) fn if_sound<T>(read: plyfs_layer_index::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error) if error.is(Errno::NOENT) => Ok(None),
        Err(error) if error.is(Errno::IO) => {
            tracing::warn!("a stored file is not used: {error}");
            Ok(None)
        }
        read => Ok(Some(read?)),
    }
}
