//! Bringing an image in from a registry, with all that a later push needs to keep its digests.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};

use serde::Serialize;
use tempfile::NamedTempFile;

use crate::disk::{exists, replace, replace_with, temporary_in};
use crate::error::Context;
use crate::oci::Digest;
use crate::oci::manifest::{self, Chosen, Descriptor};
use crate::parallel::in_parallel;
use crate::registry::{Conf, Registry};
use crate::source::open_blob;
use crate::store::PACKED;
use crate::store::import::{ingest_blob, require_diff_ids};
use crate::store::staging::{StagedLayer, Staging};
use crate::{Imported, Store, Transfer};

/// A pulled image.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pulled {
    /// What the store has now.
    #[serde(flatten)]
    pub image: Imported,
    /// The digest of its manifest.
    pub digest: String,
    /// The whole name under which a registry or a mirror had it.
    pub source: String,
    /// How many layers a lazy pull left to arrive later.
    pub lazy_layers: usize,
    /// Those that it had to pull whole.
    pub whole_layers: Vec<WholeLayer>,
}

/// A layer that could not be pulled or pushed lazily.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WholeLayer {
    /// Its place in the image, from 1 at the bottom.
    pub layer: usize,
    /// Why, for users.
    pub reason: String,
}

impl Pulled {
    pub(super) fn new(image: Imported, digest: Digest, registry: &Registry) -> Self {
        let (digest, source) = (digest.into(), registry.reference());
        Self { image, digest, source, lazy_layers: 0, whole_layers: Vec::new() }
    }
}

/// A blob that is to be kept as it came.
type Original = (Digest, NamedTempFile);
/// A layer's place in its image, its diff ID and its blob.
pub(super) type Numbered<'a> = (usize, Digest, &'a Descriptor);

/// The image that `reference` means by `registries.conf`, and the registry that has it.
pub(super) fn find(reference: &str, how: &Transfer<'_>) -> io::Result<(Registry, Chosen)> {
    let (name, conf) = (reference.trim_start_matches("docker://"), Conf::read()?);
    let (registry, top) = Registry::to_pull(&conf, &conf.meanings(name)?, how)?;
    let image = manifest::choose(&registry, top, how.platform.as_ref())?;
    require_diff_ids(&image.config, image.layers.len()).map(|()| (registry, image))
}

pub(super) fn numbered_layers(image: &Chosen) -> Vec<Numbered<'_>> {
    let layers = (1..).zip(image.config.diff_ids()).zip(&image.layers);
    layers.map(|((number, &diff_id), blob)| (number, diff_id, blob)).collect()
}

impl Store {
    /// Stores the image that `reference` means by `registries.conf`, under that same name. If that
    /// fails, the store stays as it was.
    pub fn pull(&self, reference: &str, how: &Transfer<'_>) -> io::Result<Pulled> {
        let (registry, image) = find(reference, how)?;
        let staging = self.stage(reference.trim_start_matches("docker://"))?;
        let digest = Digest::of(&image.manifest);
        if self.if_unfinished(Some(digest))?.is_some() {
            // So that what has arrived is not fetched again.
            if let Err(error) = self.finish_from(digest, &registry, how) {
                tracing::warn!("pulling anew what did not arrive lazily: {error}");
            }
        }
        let layers = numbered_layers(&image);
        let (new, originals) = self.download(&staging, &registry, &layers, how)?;
        let new_layers = staging.place(image.config.diff_ids(), new)?;
        self.keep_originals(originals, &layers, &registry)?;
        self.keep_manifest(&image.manifest, &staging)?;
        self.mark_finished(digest)?;
        Ok(Pulled::new(staging.name(&image.config, new_layers, Some(digest))?, digest, &registry))
    }

    pub(super) fn keep_originals(
        &self,
        originals: Vec<Original>,
        layers: &[Numbered<'_>],
        registry: &Registry,
    ) -> io::Result<()> {
        self.folder(PACKED)?;
        for (digest, file) in originals {
            replace(&self.original_path(digest), file)?;
        }
        let layers: Vec<_> = layers.iter().map(|&(_, diff_id, blob)| (diff_id, blob)).collect();
        self.note_packed(&layers, &registry.repository())
    }

    pub(super) fn keep_manifest(&self, bytes: &[u8], staging: &Staging<'_>) -> io::Result<()> {
        self.folder(PACKED)?;
        replace_with(&self.original_path(Digest::of(bytes)), bytes, staging.scratch())
    }

    /// Those whose blob the store lacks, or has not yet seen to hold its layer. Each stands once.
    pub(super) fn missing_layers<'a>(
        &self,
        layers: &[Numbered<'a>],
    ) -> io::Result<Vec<Numbered<'a>>> {
        let (mut seen, mut missing) = (HashSet::new(), Vec::new());
        for &layer @ (_, diff_id, blob) in layers {
            if seen.insert((diff_id, blob.digest)) && !self.has_original(diff_id, blob)? {
                missing.push(layer);
            }
        }
        Ok(missing)
    }

    /// Fetches those of `layers` that are missing.
    pub(super) fn download(
        &self,
        staging: &Staging<'_>,
        registry: &Registry,
        layers: &[Numbered<'_>],
        how: &Transfer<'_>,
    ) -> io::Result<(Vec<StagedLayer>, Vec<Original>)> {
        let mut missing = self.missing_layers(layers)?;
        // The largest one decides when all are done.
        missing.sort_by_key(|(.., blob)| Reverse(blob.size));
        let fetched = in_parallel(&missing, |&(number, diff_id, blob), stop, _| {
            let copy = temporary_in(staging.scratch())?;
            let layer = open_blob(registry, blob).and_then(|stream| {
                let stream = how.watch(stream, (number, "pulling"), Some(blob.size), stop);
                ingest_blob(staging, blob, Copying(stream, copy.as_file()), diff_id)
            });
            Ok((
                layer.about(format_args!("layer {number} ({})", blob.digest))?,
                (blob.digest, copy),
            ))
        })?;
        Ok(fetched.into_iter().unzip())
    }

    pub(super) fn has_original(&self, diff_id: Digest, blob: &Descriptor) -> io::Result<bool> {
        let is_same = |known: &Descriptor| (known.digest, known.size) == (blob.digest, blob.size);
        Ok(self.has_layer(diff_id)?
            && self.packed_forms(diff_id)?.iter().any(|form| is_same(&form.blob))
            && exists(&self.original_path(blob.digest))?)
    }
}

/// Writes what is read to a file too.
struct Copying<'a, R>(R, &'a File);

impl<R: Read> Read for Copying<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.write_all(&buffer[..count]).map(|()| count)
    }
}
