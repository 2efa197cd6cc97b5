//! An image's index: its layers, merged into one tree.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use plyfs_layer_index::erofs::{self, BLOCK_SIZE, Blob, MOST_BLOBS, Tree};

use crate::digest::Digest;
use crate::error::{Context, refuse};
use crate::layer;

#[derive(Default)]
pub(crate) struct Merge {
    tree: Tree,
    blobs: Vec<Blob>,
}

impl Merge {
    /// Goes on from a stored index, if that is sound.
    pub(crate) fn read(index: &Path) -> Option<Self> {
        let index = erofs::Image::open(index).ok()?;
        Some(Self { tree: index.to_tree().ok()?, blobs: index.blobs().ok()? })
    }

    /// Puts a layer on top.
    pub(crate) fn add(&mut self, diff_id: Digest, [blob, recipe]: &[PathBuf; 2]) -> io::Result<()> {
        let tag = diff_id.hex();
        let slot = self.blobs.iter().position(|blob| blob.tag == tag).unwrap_or(self.blobs.len());
        if slot == self.blobs.len() {
            let blocks = (fs::metadata(blob).at(blob)?.len() / BLOCK_SIZE) as u32;
            self.blobs.push(Blob { tag, blocks });
        }
        let device = u16::try_from(slot + 1)
            .map_err(|_| refuse(format_args!("plyfs takes at most {MOST_BLOBS} layers")))?;
        layer::apply(&mut self.tree, &File::open(recipe).at(recipe)?, device)
    }

    pub(crate) fn write(&self, index: &File) -> io::Result<()> {
        erofs::write(&self.tree, &self.blobs, index, 1)?;
        Ok(())
    }
}
