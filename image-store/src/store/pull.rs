//! Bringing an image in from a registry, with all that a later push needs to keep its digests.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};

use serde::Serialize;
use tempfile::NamedTempFile;

use crate::disk::{exists, holding, replace, temporary_in};
use crate::error::Context;
use crate::oci::Digest;
use crate::oci::manifest::{self, Descriptor};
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
}

/// A blob or a manifest that is to be kept as it came.
type Original = (Digest, NamedTempFile);

impl Store {
    /// Stores the image that `reference` means by `registries.conf`, under that same name. If that
    /// fails, the store stays as it was.
    pub fn pull(&self, reference: &str, how: &Transfer<'_>) -> io::Result<Pulled> {
        let (name, conf) = (reference.trim_start_matches("docker://"), Conf::read()?);
        let (registry, top) = Registry::to_pull(&conf, &conf.meanings(name)?, how)?;
        let image = manifest::choose(&registry, top, how.platform.as_ref())?;
        require_diff_ids(&image.config, image.layers.len())?;
        let layers: Vec<_> = image.config.diff_ids().iter().copied().zip(&image.layers).collect();

        let staging = self.stage(name)?;
        let (new, mut originals) = self.download(&staging, &registry, &layers, how)?;
        let digest = Digest::of(&image.manifest);
        originals.push((digest, holding(&image.manifest, staging.scratch())?));
        let new_layers = staging.place(&image.config, new)?;
        self.folder(PACKED)?;
        for (digest, file) in originals {
            replace(&self.original_path(digest), file)?;
        }
        self.note_packed(&layers, &registry.repository())?;
        let image = staging.name(&image.config, new_layers, Some(digest))?;
        Ok(Pulled { image, digest: digest.into(), source: registry.reference() })
    }

    /// Fetches each blob that the store lacks, or has not yet seen to hold its layer.
    fn download(
        &self,
        staging: &Staging<'_>,
        registry: &Registry,
        layers: &[(Digest, &Descriptor)],
        how: &Transfer<'_>,
    ) -> io::Result<(Vec<StagedLayer>, Vec<Original>)> {
        let (mut seen, mut missing) = (HashSet::new(), Vec::new());
        for (number, &(diff_id, blob)) in (1..).zip(layers) {
            if seen.insert((diff_id, blob.digest)) && !self.has_original(diff_id, blob)? {
                missing.push((number, diff_id, blob));
            }
        }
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

    fn has_original(&self, diff_id: Digest, blob: &Descriptor) -> io::Result<bool> {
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
