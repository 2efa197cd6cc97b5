//! Pulling only the tables of an image's layers.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{self, Path, PathBuf};

use parking_lot::Mutex;

use super::orders::{self, Order};
use super::plan::{self, INDEX, Layer, LazyLayer, Origin, PLAN, Plan};
use super::tables::Locator;
use crate::disk::{replace_with, sync_folder, temporary_in};
use crate::error::{Context, refuse};
use crate::layer::merge::Merge;
use crate::layer::table::Table;
use crate::oci::manifest::{self, Chosen, Descriptor};
use crate::oci::{Config, Digest};
use crate::parallel::in_parallel;
use crate::registry::Registry;
use crate::store::LAZY;
use crate::store::pull::{find, numbered_layers};
use crate::store::staging::{Staging, place};
use crate::{Imported, Pulled, Store, Transfer, WholeLayer};

/// An image in a registry, of which only the manifest and the configuration have been read.
pub struct RemoteImage {
    registry: Registry,
    image: Chosen,
}

impl RemoteImage {
    /// Looks `reference` up as a pull does.
    pub fn find(reference: &str, how: &Transfer<'_>) -> io::Result<Self> {
        find(reference, how).map(|(registry, image)| Self { registry, image })
    }

    /// For each layer, bottom first, the ID that the image claims for it and all below it.
    pub fn chain_ids(&self) -> Vec<String> {
        Digest::chains(self.image.config.diff_ids()).into_iter().skip(1).map(Into::into).collect()
    }

    /// Whether any layer has a table of contents, as a lazy pull needs.
    pub fn has_table(&self) -> bool {
        self.image.layers.iter().any(|blob| Locator::of(blob).is_ok())
    }
}

/// By the digest of the blob and its diff ID.
type Tables = HashMap<(Digest, Digest), (Table, LazyLayer)>;

impl Store {
    /// As [`pull`](Self::pull), under `name`, but of an eStargz or zstd:chunked layer it fetches only
    /// the table of contents. The rest is left to a process that it starts, which is `plyfs` on the
    /// `PATH` unless [`fetch_with_this_program`](crate::fetch_with_this_program) was called.
    pub fn pull_lazily(
        &self,
        RemoteImage { registry, image }: RemoteImage,
        name: &str,
        how: &Transfer<'_>,
    ) -> io::Result<Pulled> {
        let staging = self.stage(name.trim_start_matches("docker://"))?;
        let layers = numbered_layers(&image);
        let missing = self.missing_layers(&layers)?;
        let (origin, sizes) = (origin_of(&registry, how)?, Mutex::new(Vec::new()));
        if missing.iter().any(|(.., blob)| Locator::of(blob).is_ok()) {
            self.folder(LAZY)?;
            // It only saves time, and `tell_fetcher` reports a fetcher that cannot start.
            drop(orders::post(self, &Order::Connect(origin.clone())));
        }
        // Whatever is wrong with a table, the digests of a whole pull do not depend on it.
        let found = in_parallel(&missing, |&(_, _, blob), _, _| {
            let is_new = Cell::new(false);
            let fetch = |range| {
                is_new.set(true);
                registry.read_range(blob, range).inspect(|it| sizes.lock().push(it.len()))
            };
            Ok(self.table_of(blob, &fetch, staging.scratch()).map(|table| (table, is_new.get())))
        })?;
        let new_tables = found.iter().flatten().filter(|(_, is_new)| *is_new).count();
        let (mut tables, mut whole_layers) = (Tables::new(), Vec::new());
        for ((layer, diff_id, blob), table) in missing.into_iter().zip(found) {
            match table {
                Ok((table, _)) => drop(tables.insert((blob.digest, diff_id), table)),
                Err(error) => whole_layers.push(WholeLayer { layer, reason: error.to_string() }),
            }
        }
        let mut whole = layers.clone();
        whole.retain(|&(_, diff_id, blob)| !tables.contains_key(&(blob.digest, diff_id)));
        let (new, originals) = self.download(&staging, &registry, &whole, how)?;
        let new_layers = staging.place_layers(new)? + new_tables;
        self.keep_originals(originals, &whole, &registry)?;

        let planned = |&(_, diff_id, blob): &(usize, Digest, &Descriptor)| {
            let lazy = tables.get(&(blob.digest, diff_id)).map(|&(_, lazy)| lazy);
            Layer { diff_id, blob: blob.clone(), lazy }
        };
        let layers = layers.iter().map(planned).collect();
        let plan = Plan { version: plan::VERSION, origin, other_origins: Vec::new(), layers };
        let named = self.publish_plan(staging, &plan, &tables, &image.config, &image.manifest)?;
        if !tables.is_empty() {
            let sizes = sizes.into_inner();
            self.tell_fetcher(sizes.iter().sum::<usize>() as u64, sizes.len() as u64);
        }
        let pulled =
            Pulled::new(Imported { new_layers, ..named }, Digest::of(&image.manifest), &registry);
        Ok(Pulled { lazy_layers: tables.len(), whole_layers, ..pulled })
    }

    /// Gives the lowest `count` layers of the image `name`, finished or not, the name `new`.
    pub fn tag_lowest(&self, name: &str, count: usize, new: &str) -> io::Result<Imported> {
        let staging = self.stage(new)?;
        let (record, config) = self.described(name)?;
        let diff_ids = config.diff_ids().get(..count);
        let diff_ids =
            diff_ids.ok_or_else(|| refuse(format_args!("{name} has fewer than {count} layers")))?;
        if count == config.diff_ids().len() {
            return staging.name(&config, 0, record.manifest);
        }
        let config = config.with_diff_ids(diff_ids)?;
        let Some(manifest) = self.if_unfinished(record.manifest)? else {
            return staging.publish(&config, Vec::new());
        };
        let (mut plan, mut tables) = (self.plan(manifest)?, Tables::new());
        plan.layers.truncate(count);
        for Layer { diff_id, blob, .. } in plan.layers.iter().filter(|it| it.lazy.is_some()) {
            let lost = |_| Err(refuse(format_args!("{name} has lost a table; pull it again")));
            tables.insert((blob.digest, *diff_id), self.table_of(blob, &lost, staging.scratch())?);
        }
        let blobs: Vec<_> = plan.layers.iter().map(|layer| &layer.blob).collect();
        let manifest = manifest::write(&Descriptor::of(manifest::CONFIG, &config.bytes), &blobs);
        self.publish_plan(staging, &plan, &tables, &config, &manifest)
            .inspect(|_| self.tell_fetcher(0, 0))
    }

    /// Waits for the rest of a lazy image, which is to come from `registry` now.
    pub(crate) fn finish_from(
        &self,
        manifest: Digest,
        registry: &Registry,
        how: &Transfer<'_>,
    ) -> io::Result<()> {
        let plan = self.plan(manifest)?.coming_from(origin_of(registry, how)?);
        self.write_plan(manifest, &plan, &self.root.join(crate::store::SCRATCH))?;
        self.wait_for_rest(manifest)
    }

    /// Names the image. Its layers that are not lazy are in place.
    fn publish_plan(
        &self,
        staging: Staging<'_>,
        plan: &Plan,
        tables: &Tables,
        config: &Config,
        manifest: &[u8],
    ) -> io::Result<Imported> {
        let digest = Digest::of(manifest);
        self.keep_manifest(manifest, &staging)?;
        if tables.is_empty() {
            staging.place(config.diff_ids(), Vec::new())?;
            self.mark_finished(digest)?;
            return staging.name(config, 0, Some(digest));
        }
        // A mount may be using the index that is there, and needs the plan that it was made by.
        let _lock =
            crate::lock::FolderLock::wait_for_part(&self.root.join(LAZY), &digest.hex(), || ())?;
        let (mut plan, index) = (plan.clone(), self.lazy_path(digest, INDEX));
        match self.plan(digest).ok().filter(|old| self.can_serve(old, &index)) {
            Some(old) => plan = old.coming_from(plan.origin),
            None => {
                let file = temporary_in(staging.scratch())?;
                self.merge_lazily(&plan, tables)?.write(file.as_file())?;
                file.as_file().sync_all()?;
                std::fs::remove_file(&index).if_there().at(&index)?;
                place(file.into_temp_path(), &index)?;
                sync_folder(&self.root.join(LAZY))?;
            }
        }
        self.write_plan(digest, &plan, staging.scratch())?;
        staging.name(config, 0, Some(digest))
    }

    /// Whether `index` is sound, and the store still has the layers that `plan` takes for whole.
    fn can_serve(&self, plan: &Plan, index: &Path) -> bool {
        let is_there = |layer: &Layer| match layer.lazy {
            Some(lazy) => self.lazy_path(lazy.key, plan::CHUNKS).exists(),
            None => self.has_layer(layer.diff_id).unwrap_or(false),
        };
        plyfs_erofs::Image::open(index).is_ok() && plan.layers.iter().all(is_there)
    }

    fn merge_lazily(&self, plan: &Plan, tables: &Tables) -> io::Result<Merge> {
        let mut merge = Merge::default();
        for (number, Layer { diff_id, blob, .. }) in (1..).zip(&plan.layers) {
            match tables.get(&(blob.digest, *diff_id)) {
                Some((table, lazy)) => merge
                    .device(lazy.key, || Ok(lazy.data_size))
                    .and_then(|device| table.apply(&mut merge.tree, device)),
                None => merge.add(*diff_id, &self.layer_paths(*diff_id)),
            }
            .about(format_args!("layer {number} ({})", blob.digest))?;
        }
        Ok(merge)
    }

    fn write_plan(&self, manifest: Digest, plan: &Plan, scratch: &Path) -> io::Result<()> {
        replace_with(&self.lazy_path(manifest, PLAN), &serde_json::to_vec(plan)?, scratch)
    }

    /// The image can be used all the same, since its first read tries again.
    fn tell_fetcher(&self, bytes: u64, requests: u64) {
        if let Err(error) = orders::send(self, &Order::Look { bytes, requests }) {
            tracing::warn!("the rest is not being fetched yet: {error}");
        }
    }
}

fn origin_of(registry: &Registry, how: &Transfer<'_>) -> io::Result<Origin> {
    let lasting = |file: PathBuf| {
        let is_pipe = file.metadata().is_ok_and(|it| it.file_type().is_fifo());
        match is_pipe || ["/dev/fd", "/dev/stdin", "/proc"].iter().any(|it| file.starts_with(it)) {
            true => Err(refuse(format_args!(
                "a lazy image needs its login again later, so save {file:?} in a file"
            ))),
            false => path::absolute(file),
        }
    };
    let auth_files = how.files_of_logins()?.into_iter().map(lasting).collect::<io::Result<_>>()?;
    Ok(Origin { reference: registry.reference(), insecure: registry.is_insecure(), auth_files })
}
