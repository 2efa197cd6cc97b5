//! Sending an image to a registry, with as few bytes as it can take.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::{fs, io};

use serde::Serialize;

use crate::destination::Destination;
use crate::disk::{exists, holding};
use crate::error::{Context, refuse};
use crate::oci::Digest;
use crate::oci::manifest::{self, Descriptor, Document};
use crate::parallel::in_parallel;
use crate::registry::{Conf, Registry, hosted};
use crate::store::packed::Packed;
use crate::{Store, Transfer};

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
}

/// How a layer got into the repository.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    WasThere,
    Mounted,
    Sent,
}

/// A layer, and the one blob that will do for it if the image is as it was pulled.
type Wanted = (Digest, Option<Digest>);

struct Push<'a> {
    store: &'a Store,
    registry: Registry,
    how: &'a Transfer<'a>,
}

impl Store {
    /// Sends the image `name` to `reference`, which must say its registry. Layers that were pulled
    /// keep their digests, and so does the manifest of an image that was pulled.
    pub fn push(&self, name: &str, reference: &str, how: &Transfer<'_>) -> io::Result<Pushed> {
        let _lock = self.lock_to_read()?;
        let (record, config) = self.described(name)?;
        let pulled = record.manifest.map(|digest| self.pulled_manifest(digest)).transpose()?;
        let (to, scratch) = (hosted(reference.trim_start_matches("docker://"))?, self.scratch()?);
        let registry = Registry::to_push(&Conf::read()?, to, scratch.path(), how)?;
        let push = Push { store: self, registry, how };

        let blob_at = |at: usize| Some(pulled.as_ref()?.layers.get(at)?.digest);
        let wanted: Vec<Wanted> =
            config.diff_ids().iter().enumerate().map(|(at, &id)| (id, blob_at(at))).collect();
        let done = push.layers(&wanted)?;
        let layers: Vec<_> = wanted.iter().map(|layer| (layer.0, &done[layer].0)).collect();

        let blob = Descriptor::of(manifest::CONFIG, &config.bytes);
        push.registry.add_blob(&blob, holding(&config.bytes, scratch.path())?, &mut io::sink())?;
        let manifest = pulled.map(|pulled| pulled.bytes).unwrap_or_else(|| {
            let layers: Vec<_> = layers.iter().map(|(_, blob)| blob.in_oci_terms()).collect();
            manifest::write(&blob, &Vec::from_iter(&layers))
        });
        push.registry.add_manifest(&manifest)?;
        if let Err(error) = self.note_packed(&layers, &push.registry.repository()) {
            tracing::warn!("the next push will compress these layers again: {error}");
        }
        let by = |way| done.values().filter(move |it| it.1 == way).map(|(blob, _)| blob.size);
        Ok(Pushed {
            reference: push.registry.reference(),
            id: blob.digest.into(),
            digest: Digest::of(manifest).into(),
            layers: layers.len(),
            mounted_layers: by(Way::Mounted).count(),
            sent_layers: by(Way::Sent).count(),
            sent_bytes: by(Way::Sent).sum(),
        })
    }

    fn pulled_manifest(&self, digest: Digest) -> io::Result<Document> {
        let path = self.original_path(digest);
        let bytes =
            fs::read(&path).and_then(|it| Digest::of(&it).expect(digest, "digest").map(|()| it));
        bytes.and_then(|bytes| Document::parse(&bytes)).at(&path).about("pull the image again")
    }
}

impl Push<'_> {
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
    fn layer(
        &self,
        number: usize,
        (diff_id, only): Wanted,
        stop: &AtomicBool,
    ) -> io::Result<(Descriptor, Way)> {
        let Self { store, registry, how } = self;
        let mut forms = store.packed_forms(diff_id)?;
        forms.retain(|form| only.is_none_or(|digest| form.blob.digest == digest));
        for Packed { blob, repositories } in &forms {
            if registry.has(blob)? {
                return Ok((blob.clone(), Way::WasThere));
            }
            if repositories.iter().any(|from| registry.mount(blob, from)) {
                return Ok((blob.clone(), Way::Mounted));
            }
        }
        let send = |blob: Descriptor, file| {
            let mut sent = how.watch(io::sink(), (number, "sending"), Some(blob.size), stop);
            registry.send(&blob, file, &mut sent).map(|()| (blob, Way::Sent))
        };
        for Packed { blob, .. } in forms {
            let kept = store.original_path(blob.digest);
            if exists(&kept)? {
                return send(blob, kept);
            }
        }
        if only.is_some() {
            return Err(refuse(
                "the store has lost the blob that was pulled; pull the image again",
            ));
        }
        let (blob, file) = store.compress((number, diff_id), registry.scratch(), how, stop)?;
        match registry.has(&blob)? {
            true => Ok((blob, Way::WasThere)),
            false => send(blob, file.path().into()),
        }
    }
}
