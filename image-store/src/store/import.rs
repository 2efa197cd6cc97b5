//! Bringing an image into the store.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::error::{Context, refuse};
use crate::location::Location;
use crate::oci::manifest::Descriptor;
use crate::oci::{Config, Digest, Verified};
use crate::parallel::in_parallel;
use crate::source::{self, Layer, Layers, Source, decompress};
use crate::store::staging::{StagedLayer, Staging};
use crate::{Platform, Store, Transfer, layer};

/// A new image.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Imported {
    /// Its name, without `:latest`.
    pub name: String,
    /// The digest of its configuration.
    pub id: String,
    /// How many layers it has.
    pub layers: usize,
    /// How many of them the store did not have.
    pub new_layers: usize,
    #[serde(skip)]
    pub(crate) config: Vec<u8>,
}

impl Store {
    /// Stores the image at `source` as `name`, in place of any other of that name. If that fails,
    /// the store stays as it was.
    ///
    /// `source` is `oci:DIR[:TAG]`, `oci-archive:FILE[:TAG]`, `docker-archive:FILE[:TAG]`,
    /// `docker://REFERENCE`, `dir:FOLDER`, `tar:FILE` or a bare path.
    pub fn import(&self, source: &OsStr, name: &str, how: &Transfer<'_>) -> io::Result<Imported> {
        let staging = self.stage(name)?;
        let (first, go_on) = ((1, "reading"), AtomicBool::new(false));
        let empty = || Config::empty(&how.platform.clone().unwrap_or_else(Platform::native));
        let step = json!({ "created_by": "plyfs image import" });
        match source::open(&Location::parse(source)?, staging.scratch(), how)? {
            Source::Image(config, layers) => {
                let new = self.fetch(&staging, &config, &layers, how)?;
                staging.publish(&config, new)
            }
            Source::Tar(tar) => {
                let size = Some(tar.metadata()?).filter(|it| it.is_file()).map(|it| it.len());
                let layer =
                    staging.ingest(&mut decompress(how.watch(tar, first, size, &go_on))?)?;
                staging.publish(&empty()?.with_layer(layer.diff_id, step)?, vec![layer])
            }
            Source::Folder(folder) => {
                if self.root.canonicalize()?.starts_with(folder.canonicalize().at(&folder)?) {
                    return Err(refuse("the store is inside that folder; give another --store"));
                }
                let layer = staging.ingest_written(|out| {
                    layer::pack_folder(&folder, &mut how.watch(out, first, None, &go_on))
                })?;
                staging.publish(&empty()?.with_layer(layer.diff_id, step)?, vec![layer])
            }
        }
    }

    fn fetch(
        &self,
        staging: &Staging<'_>,
        config: &Config,
        layers: &Layers,
        how: &Transfer<'_>,
    ) -> io::Result<Vec<StagedLayer>> {
        require_diff_ids(config, layers.list.len())?;
        let mut seen = HashSet::new();
        let mut missing = Vec::new();
        for (layer, diff_id) in (1..).zip(&layers.list).zip(config.diff_ids()) {
            if seen.insert(diff_id) && !self.has_layer(*diff_id)? {
                missing.push((layer, diff_id));
            }
        }
        // The largest one decides when all are done.
        missing.sort_by_key(|((_, layer), _)| Reverse(layer.size()));
        in_parallel(&missing, |&((number, layer), &diff_id), stop, _| {
            let stream = layers.open(layer);
            let stream = stream.map(|raw| how.watch(raw, (number, "reading"), layer.size(), stop));
            let staged = stream.and_then(|stream| match layer {
                Layer::Blob(blob) => ingest_blob(staging, blob, stream, diff_id),
                Layer::Member { .. } => ingest(staging, stream, diff_id),
            });
            staged.about(format_args!("layer {number} ({layer})"))
        })
    }
}

pub(super) fn require_diff_ids(config: &Config, layers: usize) -> io::Result<()> {
    match config.diff_ids().len() {
        stated if stated == layers => Ok(()),
        stated => Err(refuse(format_args!("it has {layers} layers, but {stated} diff IDs"))),
    }
}

pub(super) fn ingest_blob(
    staging: &Staging<'_>,
    blob: &Descriptor,
    stream: impl Read,
    diff_id: Digest,
) -> io::Result<StagedLayer> {
    ingest(staging, Verified::new(stream, blob.digest, blob.size), diff_id)
}

fn ingest(
    staging: &Staging<'_>,
    mut stream: impl Read,
    diff_id: Digest,
) -> io::Result<StagedLayer> {
    let staged = staging.ingest(&mut decompress(&mut stream)?)?;
    // The digest is checked at the blob's end, which a decoder need not reach.
    io::copy(&mut stream, &mut io::sink())?;
    staged.diff_id.expect(diff_id, "diff ID").map(|()| staged)
}
