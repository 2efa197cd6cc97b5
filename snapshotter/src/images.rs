//! The stored images behind remote snapshots.
//!
//! The lowest N layers of an image are stored as `snapshots/REFERENCE+N`. A pull stores the whole
//! image, and a lower part is cut from it when something needs that part alone. Each image has a
//! [`Turn`], which is held to pull, mount or remove any part of it.

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use plyfs_image_store::{Image, RemoteImage, Store, Transfer};

use crate::record::{Remote, Usage};
use crate::turns::{Turn, Turns};

const PREFIX: &str = "snapshots/";
/// containerd asks about each layer in turn, and this long the first answer serves for the rest.
const MEMORY: Duration = Duration::from_secs(60);

/// Which images are pulled lazily, and how their registries are reached.
#[derive(Clone, Debug, Default)]
pub struct Registries {
    /// Registries, namespaces or repositories. If there is none, any image may be lazy.
    pub trusted: Vec<String>,
    /// Whether to ask for a valid certificate, if `registries.conf` is not to decide.
    pub tls_verify: Option<bool>,
    /// Where passwords are, in place of the usual files.
    pub auth_file: Option<PathBuf>,
}

impl Registries {
    fn trusts(&self, reference: &str) -> bool {
        let covers = |place: &String| {
            let rest = reference.strip_prefix(place.as_str());
            rest.is_some_and(|rest| rest.starts_with(['/', '@']))
        };
        self.trusted.is_empty() || self.trusted.iter().any(covers)
    }
}

pub(crate) struct Images {
    pub store: Store,
    pub turns: Turns,
    registries: Registries,
    /// The chain IDs of images whose top layer containerd has yet to ask for. An image that
    /// containerd is to fetch itself has none.
    recent: Mutex<HashMap<String, (Instant, Vec<String>)>>,
}

impl Images {
    pub(crate) fn new(store: Store, registries: Registries) -> Self {
        Self { store, turns: Turns::default(), registries, recent: Mutex::default() }
    }

    /// Pulls the image of `turn` lazily, if it can, and finds `chain_id` in it.
    pub(crate) fn provide(&self, turn: &Turn<'_>, chain_id: &str) -> Option<Remote> {
        let reference = turn.name.clone();
        let chain_ids = self.recall(&reference).unwrap_or_else(|| {
            let chain_ids = self.pull(&reference).unwrap_or_else(|error| {
                tracing::warn!("containerd must pull {reference:?} whole: {error:#}");
                Vec::new()
            });
            self.recent.lock().insert(reference.clone(), (Instant::now(), chain_ids.clone()));
            chain_ids
        });
        let layers = 1 + chain_ids.iter().position(|id| id == chain_id)?;
        if layers == chain_ids.len() {
            self.recent.lock().remove(&reference);
        }
        Some(Remote { reference, layers })
    }

    fn recall(&self, reference: &str) -> Option<Vec<String>> {
        let mut recent = self.recent.lock();
        recent.retain(|_, (time, _)| time.elapsed() < MEMORY);
        recent.get(reference).map(|(_, chain_ids)| chain_ids.clone())
    }

    fn pull(&self, reference: &str) -> Result<Vec<String>> {
        if !self.registries.trusts(reference) {
            tracing::warn!("containerd pulls {reference:?} whole, since --lazy-from leaves it out");
            return Ok(Vec::new());
        }
        let Registries { tls_verify, auth_file, .. } = self.registries.clone();
        let mut how = Transfer::default();
        (how.insecure, how.always_verify) = (tls_verify == Some(false), tls_verify == Some(true));
        how.auth_file = auth_file;
        let image = RemoteImage::find(reference, &how)?;
        if !image.has_table() {
            tracing::warn!("containerd pulls {reference:?} whole, since no layer has a table");
            return Ok(Vec::new());
        }
        let chain_ids = image.chain_ids();
        let whole = Remote { reference: reference.into(), layers: chain_ids.len() };
        let lazy = self.store.pull_lazily(image, &name_of(&whole), &how)?.lazy_layers;
        tracing::info!("pulled {reference:?}, with {lazy} of {} layers to come", whole.layers);
        Ok(chain_ids)
    }

    /// The image of just those layers.
    pub(crate) fn open(&self, _: &Turn<'_>, part: &Remote) -> Result<Image> {
        let name = name_of(part);
        match self.store.image(&name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => return Ok(found?),
        }
        let holds_it =
            |other: &Remote| other.reference == part.reference && other.layers > part.layers;
        let larger = self.stored()?.into_iter().find(holds_it).with_context(|| {
            format!(
                "the store has lost {name:?}; remove that image in containerd, and pull it again"
            )
        })?;
        self.store.tag_lowest(&name_of(&larger), part.layers, &name)?;
        Ok(self.store.image(&name)?)
    }

    /// Waits until those layers have arrived, and have proved to be what their image claims.
    pub(crate) fn verify(&self, part: &Remote) -> Result<()> {
        if self.open(&self.turns.take(&part.reference), part)?.is_lazy {
            self.store.finish(&name_of(part)).with_context(|| {
                format!("no layer can go on those of {:?} until they are verified", part.reference)
            })?;
        }
        Ok(())
    }

    /// The space that only this part takes, if it is stored by itself.
    pub(crate) fn usage(&self, part: &Remote) -> Result<Usage> {
        let name = name_of(part);
        let image = self.store.list()?.into_iter().find(|image| image.name == name);
        Ok(Usage { bytes: image.map_or(0, |image| image.bytes - image.shared_bytes), inodes: 0 })
    }

    pub(crate) fn stored(&self) -> Result<Vec<Remote>> {
        let parse = |name: &str| {
            let (reference, layers) = name.strip_prefix(PREFIX)?.rsplit_once('+')?;
            Some(Remote { reference: reference.into(), layers: layers.parse().ok()? })
        };
        Ok(self.store.list()?.iter().filter_map(|image| parse(&image.name)).collect())
    }

    /// Removes the stored `part`, unless it is one of those that snapshots stand for.
    pub(crate) fn remove_unless(
        &self,
        turn: &Turn<'_>,
        part: &Remote,
        needed: &BTreeSet<usize>,
    ) -> Result<bool> {
        let is_being_pulled = self.recall(&part.reference).is_some_and(|ids| !ids.is_empty());
        if is_being_pulled || needed.contains(&part.layers) {
            return Ok(false);
        }
        if let Some(&layers) = needed.range(..part.layers).next_back() {
            self.open(turn, &Remote { layers, ..part.clone() })?;
        }
        self.store.remove(&name_of(part))?;
        Ok(true)
    }
}

fn name_of(Remote { reference, layers }: &Remote) -> String {
    format!("{PREFIX}{reference}+{layers}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trust_ends_where_a_name_does() {
        let trusted = vec!["one.example".into(), "two.example/team".into()];
        let registries = Registries { trusted, ..Registries::default() };
        for inside in ["one.example/a@d", "two.example/team/a@d", "two.example/team@d"] {
            assert!(registries.trusts(inside), "{inside}");
        }
        for outside in ["one.example.org/a@d", "one.example:1/a@d", "two.example/teams/a@d"] {
            assert!(!registries.trusts(outside), "{outside}");
        }
    }
}
