//! The space that lazily pulled images take, its limit, and the counters of their fetching.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::orders::{self, Order};
use super::partial::Partial;
use super::plan::{DATA, FINISHED, INDEX, PARTIAL, PLAN};
use crate::Store;
use crate::disk::{disk_space, holding, replace_with};
use crate::error::{Context, refuse};
use crate::lock::{open_to_lock, try_lock};
use crate::oci::Digest;
use crate::store::{LAZY, SCRATCH};

const LIMIT: &str = "limit";
const COUNTERS: &str = "counters";

/// The totals of a store, over all its mounts and for as long as it has existed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LazyCounters {
    /// Of lazy layers, their tables included.
    pub fetched_bytes: u64,
    /// The range requests for those.
    pub requests: u64,
    /// How often a read had to wait for a registry.
    pub waits: u64,
    /// How long, all together.
    pub waited_seconds: f64,
    /// Requests that failed, and answers that failed their check.
    pub errors: u64,
    /// The disk space of lazy layers, and of the ordinary ones that they have become.
    #[serde(skip_deserializing)]
    pub cache_bytes: u64,
    /// The limit on that.
    #[serde(skip_deserializing)]
    pub cache_limit: Option<u64>,
}

impl Store {
    /// They may lag by a quarter of a second.
    pub fn lazy_counters(&self) -> io::Result<LazyCounters> {
        let (cache_bytes, cache_limit) = (self.cache_bytes()?, self.cache_limit()?);
        Ok(LazyCounters { cache_bytes, cache_limit, ..self.saved_counters()? })
    }

    /// From now on, a lazy image is fetched ahead of its use only if it fits in `bytes`. Beyond
    /// that, what was fetched of layers that are not mounted goes, the least recently used first.
    pub fn set_cache_limit(&self, bytes: Option<u64>) -> io::Result<()> {
        let _lock = self.lock_to_add()?;
        let path = self.folder(LAZY)?.join(LIMIT);
        replace_with(&path, &serde_json::to_vec(&bytes)?, &self.root.join(SCRATCH))?;
        match self.files_in(LAZY)?.is_empty() {
            true => Ok(()),
            false => orders::send(self, &Order::Look { bytes: 0, requests: 0 }),
        }
    }

    pub(super) fn cache_limit(&self) -> io::Result<Option<u64>> {
        let path = self.root.join(LAZY).join(LIMIT);
        let damaged = || refuse(format_args!("{path:?} is damaged; delete it to go on"));
        self.read_note(LIMIT)?.ok_or_else(damaged)
    }

    /// They are not synced, so after a power cut they may start again.
    pub(super) fn saved_counters(&self) -> io::Result<LazyCounters> {
        Ok(self.read_note(COUNTERS)?.unwrap_or_default())
    }

    pub(super) fn save_counters(&self, counters: &LazyCounters) -> io::Result<()> {
        let LazyCounters { fetched_bytes, requests, waits, waited_seconds, errors, .. } = counters;
        let fields = serde_json::json!({
            "fetched_bytes": fetched_bytes, "requests": requests, "waits": waits,
            "waited_seconds": waited_seconds, "errors": errors,
        });
        let path = self.root.join(LAZY).join(COUNTERS);
        let file = holding(fields.to_string().as_bytes(), &self.root.join(LAZY))?;
        file.persist(&path).at(&path).map(drop)
    }

    /// The default if it is missing, and `None` if it is malformed.
    fn read_note<T: DeserializeOwned + Default>(&self, name: &str) -> io::Result<Option<T>> {
        let path = self.root.join(LAZY).join(name);
        let bytes = fs::read(&path).if_there().at(&path)?;
        Ok(bytes.map_or_else(|| Some(T::default()), |bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// The digests that name files of these kinds.
    pub(super) fn lazy_names(&self, kinds: &[&str]) -> io::Result<HashSet<Digest>> {
        let mut files = self.files_in(LAZY)?;
        files.retain(|path| kinds.iter().any(|kind| path.extension() == Some(kind.as_ref())));
        Ok(files.iter().filter_map(|path| Digest::in_name(path)).collect())
    }

    pub(super) fn cache_bytes(&self) -> io::Result<u64> {
        let mut files: HashSet<PathBuf> = self.files_in(LAZY)?.into_iter().collect();
        for manifest in self.lazy_names(&[PLAN, FINISHED])? {
            let layers = self.plan(manifest).if_there()?.into_iter().flat_map(|plan| plan.layers);
            for layer in layers.filter(|layer| layer.lazy.is_some()) {
                files.extend(self.layer_paths(layer.diff_id));
                files.insert(self.original_path(layer.blob.digest));
            }
        }
        files.iter().map(|path| disk_space(path)).sum()
    }

    /// The layers of which something was fetched, the least recently used first.
    pub(super) fn cached_layers(&self) -> io::Result<Vec<Digest>> {
        let last_use = |key| {
            let time =
                |kind| self.lazy_path(key, kind).metadata().and_then(|it| it.modified()).ok();
            time(DATA).max(time(PARTIAL)).unwrap_or(SystemTime::UNIX_EPOCH)
        };
        let mut keys = Vec::from_iter(self.lazy_names(&[DATA, PARTIAL])?);
        keys.sort_by_cached_key(|&key| last_use(key));
        Ok(keys)
    }

    pub(super) fn is_mounted_lazily(&self, manifest: Digest) -> io::Result<bool> {
        let path = self.lazy_path(manifest, INDEX);
        let index = open_to_lock(&path, &mut File::options()).if_there().at(&path)?;
        index.map_or(Ok(false), |index| Ok(!try_lock(&index).at(&path)?))
    }

    /// Removes what was fetched of a layer, unless a mount has read it. Returns the space that it freed.
    /// Only the fetcher may call it.
    pub(super) fn evict(&self, key: Digest) -> io::Result<Option<u64>> {
        let path = self.lazy_path(key, DATA);
        let data = open_to_lock(&path, &mut File::options()).if_there().at(&path)?;
        if !data.as_ref().map_or(Ok(true), try_lock).at(&path)? {
            return Ok(None);
        }
        let freed = disk_space(&path)? + disk_space(&self.lazy_path(key, PARTIAL))?;
        if data.is_some() {
            fs::remove_file(&path).if_there().at(&path)?;
        }
        Partial::remove(self, key).map(|()| Some(freed))
    }
}
