//! Sending an image to a registry, with as few bytes as it can take.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::{fs, io};

use serde::Serialize;
use tempfile::TempDir;

use crate::destination::Destination;
use crate::disk::{exists, holding};
use crate::error::{Context, refuse};
use crate::oci::manifest::{self, Descriptor, Document};
use crate::oci::{Config, Digest};
use crate::parallel::in_parallel;
use crate::registry::{Conf, Reference, Registry};
use crate::store::packed::Packed;
use crate::{Store, Transfer, WholeLayer};

/// A pushed image.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pushed {
    /// Its whole name in the registry.
    pub reference: String,
    /// The digest of its configuration.
    pub id: String,
    /// The digest of its manifest.
    pub digest: String,
    /// How many layers it has.
    pub layers: usize,
    /// How many of them the registry took from another of its repositories.
    pub mounted_layers: usize,
    /// How many were sent. The repository had the rest.
    pub sent_layers: usize,
    /// The size of those.
    pub sent_bytes: u64,
    /// The layers that a lazy push could give no table of contents.
    pub whole_layers: Vec<WholeLayer>,
}

/// How a layer got into the repository.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    WasThere,
    Mounted,
    Sent,
}

/// A layer, and the one blob that will do for it if the image is as it was pulled.
type Wanted = (Digest, Option<Digest>);

pub(super) struct Push<'a> {
    pub(super) store: &'a Store,
    pub(super) registry: Registry,
    pub(super) how: &'a Transfer<'a>,
    scratch: TempDir,
}

impl Store {
    /// Sends the image `name` to `reference`, which must say its registry. Layers that were pulled
    /// keep their digests, and so does the manifest of an image that was pulled.
    pub fn push(&self, name: &str, reference: &str, how: &Transfer<'_>) -> io::Result<Pushed> {
        let _lock = self.lock_to_read()?;
        let (record, config) = self.described(name)?;
        let pulled = record.manifest.map(|digest| self.pulled_manifest(digest)).transpose()?;
        let push = Push::start(self, name, reference, how)?;

        let blob_at = |at: usize| Some(pulled.as_ref()?.layers.get(at)?.digest);
        let wanted: Vec<Wanted> =
            config.diff_ids().iter().enumerate().map(|(at, &id)| (id, blob_at(at))).collect();
        let done = push.layers(&wanted)?;
        let layers: Vec<_> = wanted.iter().map(|layer| (layer.0, &done[layer].0)).collect();

        let blobs: Vec<_> = layers.iter().map(|&(_, blob)| blob).collect();
        let pushed = push.publish(&config, pulled.map(|it| it.bytes), &blobs, done.values())?;
        if let Err(error) = self.note_packed(&layers, &push.registry.repository()) {
            tracing::warn!("the next push will compress these layers again: {error}");
        }
        Ok(pushed)
    }

    fn pulled_manifest(&self, digest: Digest) -> io::Result<Document> {
        let path = self.original_path(digest);
        let bytes =
            fs::read(&path).and_then(|it| Digest::of(&it).expect(digest, "digest").map(|()| it));
        bytes.and_then(|bytes| Document::parse(&bytes)).at(&path).about("pull the image again")
    }
}

impl<'a> Push<'a> {
    /// Connects, and waits until the store has all of the image `name`.
    pub(super) fn start(
        store: &'a Store,
        name: &str,
        reference: &str,
        how: &'a Transfer<'a>,
    ) -> io::Result<Self> {
        let to = Reference::hosted(reference.trim_start_matches("docker://"))?;
        store.finish(name)?;
        let scratch = store.scratch()?;
        let registry = Registry::to_push(&Conf::read()?, to, scratch.path(), how)?;
        Ok(Self { store, registry, how, scratch })
    }

    /// Sends the configuration, and `manifest` or else a new one. `done` has each distinct layer.
    pub(super) fn publish<'b>(
        &self,
        config: &Config,
        manifest: Option<Vec<u8>>,
        layers: &[&Descriptor],
        done: impl Iterator<Item = &'b (Descriptor, Way)> + Clone,
    ) -> io::Result<Pushed> {
        let blob = Descriptor::of(manifest::CONFIG, &config.bytes);
        let file = holding(&config.bytes, self.scratch.path())?;
        self.registry.add_blob(&blob, file, &mut io::sink())?;
        let manifest = manifest.unwrap_or_else(|| {
            let layers: Vec<_> = layers.iter().map(|blob| blob.in_oci_terms()).collect();
            manifest::write(&blob, &Vec::from_iter(&layers))
        });
        self.registry.add_manifest(&manifest)?;
        let by = |way| done.clone().filter(move |it| it.1 == way).map(|(blob, _)| blob.size);
        Ok(Pushed {
            reference: self.registry.reference(),
            id: blob.digest.into(),
            digest: Digest::of(manifest).into(),
            layers: layers.len(),
            mounted_layers: by(Way::Mounted).count(),
            sent_layers: by(Way::Sent).count(),
            sent_bytes: by(Way::Sent).sum(),
            whole_layers: Vec::new(),
        })
    }

    fn layers(&self, wanted: &[Wanted]) -> io::Result<HashMap<Wanted, (Descriptor, Way)>> {
        let mut seen = HashSet::new();
        let distinct: Vec<_> = (1..).zip(wanted).filter(|it| seen.insert(it.1)).collect();
        let done = in_parallel(&distinct, |&(number, &layer), stop, _| {
            let done = self.layer(number, layer, stop);
            Ok((layer, done.about(format_args!("layer {number} ({})", layer.0))?))
        })?;
        Ok(done.into_iter().collect())
    }

    /// Tries the ways in the order of their cost.
    pub(super) fn layer(
        &self,
        number: usize,
        (diff_id, only): Wanted,
        stop: &AtomicBool,
    ) -> io::Result<(Descriptor, Way)> {
        let Self { store, registry, how, .. } = self;
        let mut forms = store.packed_forms(diff_id)?;
        forms.retain(|form| only.is_none_or(|digest| form.blob.digest == digest));
        if only.is_none() {
            // They are the word of whichever image brought the blob, and may point to a false table.
            forms.iter_mut().for_each(|form| form.blob.annotations.clear());
        }
        for Packed { blob, repositories } in &forms {
            if registry.has(blob)? {
                return Ok((blob.clone(), Way::WasThere));
            }
            if repositories.iter().any(|from| registry.mount(blob, from)) {
                return Ok((blob.clone(), Way::Mounted));
            }
        }
        for Packed { blob, .. } in forms {
            let kept = store.original_path(blob.digest);
            if exists(&kept)? {
                return self.send(number, blob, kept, stop);
            }
        }
        if only.is_some() {
            return Err(refuse(
                "the store has lost the blob that was pulled; pull the image again",
            ));
        }
        let (blob, file) = store.compress((number, diff_id), registry.scratch(), how, stop)?;
        self.send_if_missing(number, blob, file.path().into(), stop)
    }

    pub(super) fn send_if_missing(
        &self,
        number: usize,
        blob: Descriptor,
        file: PathBuf,
        stop: &AtomicBool,
    ) -> io::Result<(Descriptor, Way)> {
        match self.registry.has(&blob)? {
            true => Ok((blob, Way::WasThere)),
            false => self.send(number, blob, file, stop),
        }
    }

    fn send(
        &self,
        number: usize,
        blob: Descriptor,
        file: PathBuf,
        stop: &AtomicBool,
    ) -> io::Result<(Descriptor, Way)> {
        let mut sent = self.how.watch(io::sink(), (number, "sending"), Some(blob.size), stop);
        self.registry.send(&blob, file, &mut sent).map(|()| (blob, Way::Sent))
    }
}
