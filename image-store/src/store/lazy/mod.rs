//! Images that can be mounted before their layers have arrived.
//!
//! `pull` fetches each layer's table of contents, and writes a `plan` and an index. A mount's `reader`
//! checks chunks against the table, and sends `orders` for missing bytes to the store's one `fetcher`.
//! That gathers each compressed blob in a `partial` file, and takes a complete one in as any pull does.
//!
//! Only a manifest vouches for a table, and nothing ties either to a diff ID. So nothing here is
//! filed under a diff ID or a chain ID, where other images would find it.

#[cfg(feature = "registry")]
pub(crate) mod cache;
#[cfg(feature = "registry")]
mod chunks;
#[cfg(feature = "registry")]
mod fetcher;
#[cfg(feature = "registry")]
pub(crate) mod orders;
#[cfg(feature = "registry")]
mod partial;
mod plan;
#[cfg(feature = "registry")]
pub(crate) mod pull;
#[cfg(feature = "registry")]
mod push;
#[cfg(feature = "registry")]
mod ranges;
#[cfg(feature = "registry")]
mod reader;
#[cfg(feature = "registry")]
mod tables;

use std::io;

use plyfs_layer_index::ImageFiles;

pub(super) use self::plan::PARTIAL;
use crate::Store;
use crate::error::Context;
use crate::oci::{Config, Digest};

impl Store {
    /// Waits until the store has all of the image `name`, as it has unless that was pulled lazily.
    pub fn finish(&self, name: &str) -> io::Result<()> {
        let (record, _) = self.described(name)?;
        record.manifest.map_or(Ok(()), |manifest| self.finish_named(manifest, name))
    }

    /// `image` as ordinary files of its store. If it was pulled lazily, this waits for the rest.
    pub fn finished(image: &ImageFiles) -> io::Result<ImageFiles> {
        let Some(root) = image.blobs.parent() else { return Ok(image.clone()) };
        let store = Self { root: root.into() };
        let Some(manifest) = store.manifest_of_index(&image.index) else {
            return Ok(image.clone());
        };
        store.finish_named(manifest, &image.name)?;
        let mut files = image.clone();
        let chain = Config::parse(image.configuration.to_vec())?.chain();
        (files.index, files.provider) = (store.index_of(chain)?, None);
        Ok(files)
    }

    fn finish_named(&self, manifest: Digest, name: &str) -> io::Result<()> {
        let finished = self.if_unfinished(Some(manifest))?.map(|_| self.wait_for_rest(manifest));
        finished.unwrap_or(Ok(())).about(format_args!("cannot fetch the rest of {name}"))
    }
}

#[cfg(not(feature = "registry"))]
impl Store {
    pub(crate) fn read_lazily(&self, manifest: Digest, _: &mut ImageFiles) -> io::Result<()> {
        self.wait_for_rest(manifest)
    }

    fn wait_for_rest(&self, _: Digest) -> io::Result<()> {
        Err(crate::location::no_registries()).about("the image was pulled lazily")
    }
}
