//! What the fetcher knows: the unfinished images, their blobs, and who waits for what.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::report;
use crate::disk::exists;
use crate::error::Context;
use crate::oci::Digest;
use crate::oci::manifest::Descriptor;
use crate::store::IMAGES;
use crate::store::lazy::orders::PATIENCE;
use crate::store::lazy::partial::Partial;
use crate::store::lazy::plan::{FINISHED, LazyLayer, Origin, PLAN};
use crate::{LazyCounters, Store};

pub(super) struct State {
    store: Store,
    /// When an image last got or lost its name.
    named_at: Option<SystemTime>,
    /// By their manifests' digests.
    pub(super) images: HashMap<Digest, Image>,
    /// By their layers' keys. One that was evicted is missing until it is needed again.
    pub(super) blobs: HashMap<Digest, Blob>,
    /// What programs wait for, oldest first.
    pub(super) wants: BTreeMap<u64, Want>,
    /// How many requests are under way for each purpose.
    pub(super) requests: HashMap<Purpose, usize>,
    /// When a program last needed the network, or may be about to.
    pub(super) last_urgent: Instant,
    /// How much the next request in the background asks for.
    pub(super) slice: u64,
    pub(super) orders: usize,
    pub(super) is_finishing: bool,
    pub(super) counters: LazyCounters,
}

pub(super) struct Image {
    pub(super) origin: Arc<Origin>,
    /// They take turns with that while it fails.
    pub(super) other_origins: VecDeque<Arc<Origin>>,
    /// Its lazy layers that the store lacks as ordinary ones.
    pub(super) pending: Vec<Pending>,
    /// It has a name, and fits under the limit.
    pub(super) is_admitted: bool,
    /// How many wait for all of it.
    pub(super) waiters: usize,
    /// Why it cannot be finished.
    pub(super) failure: Option<String>,
    /// By the keys of the layers whose last request failed.
    pub(super) troubles: HashMap<Digest, Trouble>,
    /// How often a complete blob had the wrong digest.
    pub(super) mismatches: u32,
    /// The bytes that have arrived for it.
    pub(super) progress: u64,
}

#[derive(Clone)]
pub(super) struct Pending {
    pub(super) diff_id: Digest,
    pub(super) blob: Descriptor,
    pub(super) lazy: LazyLayer,
}

pub(super) struct Trouble {
    pub(super) cause: String,
    pub(super) since: Instant,
    pub(super) failures: u32,
    pub(super) not_before: Instant,
}

#[derive(Default)]
pub(super) struct Blob {
    /// `None` if the store has the whole blob.
    pub(super) partial: Option<Partial>,
    /// What is being fetched.
    pub(super) claims: Vec<Range<u64>>,
    /// A program has read from it.
    pub(super) was_wanted: bool,
    /// It is being taken in, and must not change.
    pub(super) is_sealed: bool,
}

pub(super) struct Want {
    pub(super) manifest: Digest,
    pub(super) key: Digest,
    pub(super) range: Range<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Purpose {
    Wanted,
    /// What a recorded run read.
    Expected,
    Rest,
}

impl Image {
    /// Whether all of it is to be fetched.
    pub(super) fn is_due(&self) -> bool {
        (self.is_admitted || self.waiters > 0) && self.failure.is_none()
    }

    /// Unless someone waits, a layer that keeps failing is left to the next fetcher.
    pub(super) fn has_given_up(&self, key: Digest) -> bool {
        let longest: Duration = 10 * *PATIENCE;
        self.waiters == 0 && self.troubles.get(&key).is_some_and(|it| it.since.elapsed() > longest)
    }
}

impl Blob {
    pub(super) fn has(&self, range: Range<u64>) -> bool {
        self.partial.as_ref().is_none_or(|partial| partial.arrived.gap(range).is_none())
    }
}

impl State {
    pub(super) fn new(store: &Store) -> io::Result<Self> {
        let (images, blobs, wants, requests, orders, is_finishing, slice) = Default::default();
        let (counters, store, last_urgent) =
            (store.saved_counters()?, store.clone(), Instant::now());
        Ok(Self {
            store,
            named_at: None,
            images,
            blobs,
            wants,
            requests,
            last_urgent,
            slice,
            orders,
            is_finishing,
            counters,
        })
    }

    /// Reads the plans anew, and decides which images are fetched in full.
    pub(super) fn look(&mut self) -> io::Result<()> {
        let manifests = self.store.lazy_names(&[PLAN])?;
        self.images.retain(|manifest, _| manifests.contains(manifest));
        for &manifest in &manifests {
            // One damaged plan must not stop the others.
            report(self.load(manifest));
        }
        self.last_urgent = Instant::now();
        self.admit().and_then(|()| self.trim())
    }

    /// Stops fetching an image that has lost its name, and closes the files that were pruned.
    pub(super) fn follow_removals(&mut self) -> io::Result<()> {
        for manifest in Vec::from_iter(self.images.keys().copied()) {
            if self.store.if_unfinished(Some(manifest))?.is_none() {
                self.images.remove(&manifest);
            }
        }
        let pending = self.images.values().flat_map(|image| &image.pending);
        let pending: HashSet<_> = pending.map(|layer| layer.lazy.key).collect();
        self.blobs.retain(|key, blob| blob.is_sealed || pending.contains(key));
        let names = self.store.root.join(IMAGES);
        let named_at = names.metadata().and_then(|it| it.modified()).if_there().at(&names)?;
        if std::mem::replace(&mut self.named_at, named_at) == named_at {
            Ok(())
        } else {
            self.admit()
        }
    }

    /// Reads one plan anew, unless its image is finished. What has gone wrong with that is forgotten.
    pub(super) fn load(&mut self, manifest: Digest) -> io::Result<()> {
        if self.store.if_unfinished(Some(manifest))?.is_none() {
            self.images.remove(&manifest);
            return Ok(());
        }
        let (plan, mut pending) = (self.store.plan(manifest)?, Vec::new());
        for layer in plan.layers {
            let Some(lazy) = layer.lazy else { continue };
            if !self.store.has_original(layer.diff_id, &layer.blob)? {
                self.open_blob(lazy.key, layer.blob.digest)?;
                pending.push(Pending { diff_id: layer.diff_id, blob: layer.blob, lazy });
            }
        }
        let old =
            self.images.remove(&manifest).map(|old| (old.is_admitted, old.waiters, old.progress));
        let (is_admitted, waiters, progress) = old.unwrap_or_default();
        let (origin, (failure, troubles, mismatches)) = (plan.origin.into(), Default::default());
        let image = Image {
            origin,
            other_origins: plan.other_origins.into_iter().map(Arc::new).collect(),
            pending,
            is_admitted,
            waiters,
            failure,
            troubles,
            mismatches,
            progress,
        };
        self.images.insert(manifest, image);
        Ok(())
    }

    /// Brings what is known of a blob in line with the disk, which `prune` and `pull` change too.
    pub(super) fn open_blob(&mut self, key: Digest, digest: Digest) -> io::Result<&mut Blob> {
        let is_whole = exists(&self.store.original_path(digest))?;
        let open = self.blobs.get(&key).and_then(|blob| blob.partial.as_ref());
        let must_open = !is_whole && open.map_or(Ok(true), Partial::was_pruned)?;
        let partial = must_open.then(|| Partial::open(&self.store, key)).transpose()?;
        let blob = self.blobs.entry(key).or_default();
        if is_whole || must_open {
            blob.partial = partial;
        }
        Ok(blob)
    }

    fn admit(&mut self) -> io::Result<()> {
        let named: HashSet<_> =
            self.store.images()?.iter().filter_map(|it| it.0.manifest).collect();
        let mut room = match self.store.cache_limit()? {
            Some(limit) => limit.saturating_sub(self.store.cache_bytes()?),
            None => u64::MAX,
        };
        let mut images = Vec::from_iter(&mut self.images);
        // What has been begun is finished first.
        images.sort_by_key(|(_, image)| !image.is_admitted);
        let mut counted = HashSet::new();
        for (manifest, image) in images {
            let new = image.pending.iter().filter(|layer| !counted.contains(&layer.lazy.key));
            let needs = new.map(|Pending { blob, lazy, .. }| {
                let partial = self.blobs.get(&lazy.key).and_then(|blob| blob.partial.as_ref());
                let missing = partial.map_or(0, |it| blob.size.saturating_sub(it.arrived.bytes()));
                missing.saturating_add(lazy.data_size)
            });
            let needed = needs.fold(0, u64::saturating_add);
            image.is_admitted = named.contains(manifest) && needed <= room;
            if image.is_admitted {
                room -= needed;
                counted.extend(image.pending.iter().map(|layer| layer.lazy.key));
            }
        }
        Ok(())
    }

    /// Evicts the layers that have become ordinary ones, and others while the cache is over its limit.
    pub(super) fn trim(&mut self) -> io::Result<()> {
        let limit = self.store.cache_limit()?;
        let over =
            limit.map(|limit| io::Result::Ok(self.store.cache_bytes()?.saturating_sub(limit)));
        let mut over = over.transpose()?.unwrap_or(0);
        let mut finished = HashSet::new();
        for manifest in self.store.lazy_names(&[FINISHED])? {
            let layers = self.store.plan(manifest).into_iter().flat_map(|plan| plan.layers);
            finished.extend(layers.filter_map(|layer| Some(layer.lazy?.key)));
        }
        let (mut pending, mut kept) = (HashSet::new(), HashSet::new());
        for (&manifest, image) in &self.images {
            let keys = image.pending.iter().map(|layer| layer.lazy.key);
            pending.extend(keys.clone());
            if image.is_due() || over > 0 && self.store.is_mounted_lazily(manifest)? {
                kept.extend(keys);
            }
        }
        for key in self.store.cached_layers()? {
            let is_needless = !pending.contains(&key) && finished.contains(&key);
            let is_in_use = kept.contains(&key)
                || self
                    .blobs
                    .get(&key)
                    .is_some_and(|blob| !blob.claims.is_empty() || blob.is_sealed)
                || self.wants.values().any(|want| want.key == key);
            if !is_in_use
                && (is_needless || over > 0)
                && let Some(freed) = self.store.evict(key)?
            {
                self.blobs.remove(&key);
                over = over.saturating_sub(freed);
            }
        }
        Ok(())
    }

    pub(super) fn is_busy(&self) -> bool {
        let has_work = |image: &Image| {
            image.is_due()
                && (image.pending.is_empty()
                    || image.pending.iter().any(|it| !image.has_given_up(it.lazy.key)))
        };
        self.orders > 0
            || self.is_finishing
            || self.requests.values().any(|&count| count > 0)
            || self.images.values().any(has_work)
    }
}
