//! Making ordinary layers of complete blobs, by their tars alone, and then ordinary images.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;

use parking_lot::MutexGuard;

use super::state::{Pending, State};
use super::{Fetcher, report};
use crate::disk::{exists, sync_folder};
use crate::error::Context;
use crate::layer::table::LARGEST_CHUNK;
use crate::oci::{Digest, Verified};
use crate::registry::Reference;
use crate::store::PACKED;
use crate::store::import::ingest_blob;
use crate::store::lazy::chunks::{self, unless_malformed};
use crate::store::lazy::orders::TICK;
use crate::store::lazy::partial::Partial;
use crate::store::lazy::plan::{CHUNKS, PARTIAL};
use crate::store::lazy::ranges::Ranges;

/// How often a complete blob may have the wrong digest.
const MOST_MISMATCHES: u32 = 8;
/// A staging needs one, though nothing here gets a name.
const NAME: &str = "lazy";

enum Outcome {
    Finished,
    /// These ranges are to be fetched again.
    Mismatch(Vec<Range<u64>>),
}

impl State {
    /// An image that is due, with a layer whose blob is complete or else with no layer left.
    fn next_to_finish(&self) -> Option<(Digest, Option<Pending>)> {
        let is_complete = |layer: &&Pending| {
            let blob = self.blobs.get(&layer.lazy.key);
            blob.is_some_and(|blob| blob.claims.is_empty() && blob.has(0..layer.blob.size))
        };
        self.images.iter().filter(|(_, image)| image.is_due()).find_map(|(&manifest, image)| {
            let layer = image.pending.iter().find(is_complete);
            (layer.is_some() || image.pending.is_empty()).then(|| (manifest, layer.cloned()))
        })
    }
}

impl Fetcher {
    pub(super) fn finish_layers(&self) {
        let mut state = self.state.lock();
        loop {
            let Some((manifest, layer)) = state.next_to_finish() else {
                self.work.wait_for(&mut state, TICK);
                continue;
            };
            state.is_finishing = true;
            let finished = match &layer {
                Some(layer) => self
                    .finish_layer(&mut state, manifest, layer)
                    .about(format_args!("the layer {}", layer.blob.digest)),
                None => self.finish_image(&mut state, manifest),
            };
            state.is_finishing = false;
            if let Err(error) = finished {
                state.counters.errors += 1;
                if let Some(image) = state.images.get_mut(&manifest) {
                    tracing::warn!("cannot finish {}: {error}", image.origin.reference);
                    image.failure = Some(error.to_string());
                }
            }
            self.work.notify_all();
            self.progress.notify_all();
        }
    }

    fn finish_image(&self, state: &mut MutexGuard<'_, State>, manifest: Digest) -> io::Result<()> {
        MutexGuard::unlocked(state, || {
            let staging = self.store.stage(NAME)?;
            let diff_ids: Vec<_> =
                self.store.plan(manifest)?.layers.iter().map(|it| it.diff_id).collect();
            staging.place(&diff_ids, Vec::new())?;
            self.store.mark_finished(manifest)
        })?;
        state.images.remove(&manifest);
        report(self.store.save_counters(&state.counters).and(state.trim()));
        Ok(())
    }

    fn finish_layer(
        &self,
        state: &mut MutexGuard<'_, State>,
        manifest: Digest,
        layer: &Pending,
    ) -> io::Result<()> {
        let (key, image) = (layer.lazy.key, &state.images[&manifest]);
        let (origin, mismatches) = (image.origin.clone(), image.mismatches);
        state.blobs.entry(key).and_modify(|blob| blob.is_sealed = true);
        let outcome =
            MutexGuard::unlocked(state, || self.take_in(layer, &origin.reference, mismatches));
        state.blobs.entry(key).and_modify(|blob| blob.is_sealed = false);
        let (outcome, blob) = (outcome?, state.open_blob(key, layer.blob.digest)?);
        let Outcome::Mismatch(bad) = outcome else {
            for image in state.images.values_mut() {
                image
                    .pending
                    .retain(|other| (other.lazy.key, other.diff_id) != (key, layer.diff_id));
            }
            return Ok(());
        };
        if let Some(partial) = &mut blob.partial {
            bad.into_iter().try_for_each(|range| partial.forget(range))?;
        }
        if mismatches == MOST_MISMATCHES {
            return Err(io::Error::other("what the registry sends keeps having the wrong digest"));
        }
        state.counters.errors += 1;
        state.images.entry(manifest).and_modify(|image| image.mismatches += 1);
        Ok(())
    }

    /// As a whole pull would, from the blob on disk.
    fn take_in(&self, layer: &Pending, source: &str, mismatches: u32) -> io::Result<Outcome> {
        let (store, Pending { diff_id, blob, lazy }) = (&self.store, layer);
        let (staging, whole) = (store.stage(NAME)?, store.original_path(blob.digest));
        let path: PathBuf =
            if exists(&whole)? { whole.clone() } else { store.lazy_path(lazy.key, PARTIAL) };
        if path != whole {
            // Or damage that has made it longer would never be put right.
            File::options()
                .write(true)
                .open(&path)
                .and_then(|it| it.set_len(blob.size))
                .at(&path)?;
        }
        let open = || File::open(&path).at(&path);
        let staged = match ingest_blob(&staging, blob, open()?, *diff_id) {
            Ok(staged) => staged,
            Err(error) => {
                let check =
                    io::copy(&mut Verified::new(open()?, blob.digest, blob.size), &mut io::sink());
                return match unless_malformed(check)? {
                    None if path != whole => {
                        Ok(Outcome::Mismatch(self.suspects(layer, &open()?, mismatches)?))
                    }
                    _ => Err(error),
                };
            }
        };
        staging.place_layers(vec![staged])?;
        let (folder, source) = (store.folder(PACKED)?, Reference::hosted(source)?);
        open()?.sync_all().and_then(|()| fs::rename(&path, &whole)).at(&path)?;
        sync_folder(&folder)?;
        Partial::remove(store, lazy.key)?;
        let repository = source.without_version();
        store.note_packed(&[(*diff_id, blob)], &repository)?;
        if !store.has_true_table(*diff_id, blob)? {
            let (blob, source) = (blob.digest, source.whole());
            tracing::warn!(
                "the table of {blob} in {source} disagrees with its tar, which counts from now on"
            );
        }
        Ok(Outcome::Finished)
    }

    /// The parts of a blob with the wrong digest that its table does not vouch for. A few bytes
    /// of each chunk, such as its gzip header, have no check at all, so every third time it is all.
    fn suspects(
        &self,
        layer: &Pending,
        blob: &File,
        mismatches: u32,
    ) -> io::Result<Vec<Range<u64>>> {
        let (mut good, size) = (Ranges::default(), layer.blob.size);
        let chunks = chunks::read(&self.store.lazy_path(layer.lazy.key, CHUNKS))?;
        for group in chunks.chunk_by(|a, b| a.start == b.start).filter(|_| mismatches % 3 != 2) {
            let Some(rest) = chunks::unpack(blob, group, |_, _| Ok(()))? else { continue };
            if unless_malformed(io::copy(&mut rest.take(LARGEST_CHUNK), &mut io::sink()))?.is_some()
            {
                good.add(group[0].start..group[0].end);
            }
        }
        let gaps = std::iter::successors(good.gap(0..size), |last| good.gap(last.end..size));
        Ok(gaps.collect())
    }
}
