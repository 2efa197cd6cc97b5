//! Pushing an image with layers that can be pulled lazily.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufWriter};
use std::sync::atomic::AtomicBool;

use crate::destination::Destination;
use crate::disk::temporary_in;
use crate::error::Context;
use crate::layer::estargz::{self, Conversion};
use crate::oci::manifest::{self, Descriptor};
use crate::oci::{Digest, Hashing};
use crate::parallel::in_parallel;
use crate::store::packed::Packed;
use crate::store::push::{Push, Way};
use crate::store::reads::blocks_of;
use crate::{Pushed, Store, Transfer, WholeLayer};

/// A layer in the registry.
struct Sent {
    diff_id: Digest,
    how: (Descriptor, Way),
    /// Why it has no table.
    obstacle: Option<&'static str>,
}

impl Store {
    /// As [`push`](Self::push), but writes each layer that has no table of contents as eStargz. That
    /// gives it another diff ID, and the image in the registry another ID. `first` is a list as
    /// [`record_reads`](crate::record_reads) writes it, whose files go to the front of their layers.
    pub fn push_lazily(
        &self,
        name: &str,
        reference: &str,
        first: &[u8],
        how: &Transfer<'_>,
    ) -> io::Result<Pushed> {
        let _lock = self.lock_to_read()?;
        let (config, push) = (self.config(name)?, Push::start(self, name, reference, how)?);
        let blocks = blocks_of(first, &self.index_of(config.chain())?)?;
        let mut seen = HashSet::new();
        let distinct: Vec<_> =
            (1..).zip(config.diff_ids()).filter(|it| seen.insert(it.1)).collect();
        let sent = in_parallel(&distinct, |&(number, &id), stop, _| {
            let blocks = blocks.get(&id.hex()).map_or(&[][..], Vec::as_slice);
            let sent = push.lazy_layer((number, config.diff_ids()), blocks, stop);
            Ok((id, sent.about(format_args!("layer {number} ({id})"))?))
        })?;
        let sent: HashMap<_, _> = sent.into_iter().collect();
        let layers = config.diff_ids().iter().map(|id| &sent[id]);
        let (diff_ids, blobs): (Vec<_>, Vec<_>) = layers.map(|it| (it.diff_id, &it.how.0)).unzip();
        let config = config.with_diff_ids(&diff_ids)?;
        let pushed = push.publish(&config, None, &blobs, sent.values().map(|it| &it.how))?;
        let whole_layers = distinct.iter().filter_map(|&(layer, id)| {
            Some(WholeLayer { layer, reason: sent[id].obstacle?.into() })
        });
        Ok(Pushed { whole_layers: whole_layers.collect(), ..pushed })
    }
}

impl Push<'_> {
    fn lazy_layer(
        &self,
        (number, diff_ids): (usize, &[Digest]),
        first: &[u32],
        stop: &AtomicBool,
    ) -> io::Result<Sent> {
        let Self { store, registry, how, .. } = self;
        let diff_id = diff_ids[number - 1];
        let as_it_is = |only, obstacle| {
            Ok(Sent { diff_id, how: self.layer(number, (diff_id, only), stop)?, obstacle })
        };
        // Any image may have brought a blob for this layer, with a table of its own making.
        for Packed { blob, .. } in store.packed_forms(diff_id)? {
            if first.is_empty() && store.has_true_table(diff_id, &blob)? {
                return as_it_is(Some(blob.digest), None);
            }
        }
        // The new digests would vouch for whatever damage the stored layer has.
        store.rebuild(diff_id, how.watch(io::sink(), (number, "checking"), None, stop))?;
        let [blob, recipe] = store.layer_paths(diff_id).map(|path| File::open(&path).at(&path));
        // A layer that is there twice goes onto two trees.
        let needs_tree = !first.is_empty() && !diff_ids[number..].contains(&diff_id);
        let below = needs_tree.then(|| store.merge_of(&diff_ids[..number - 1])).transpose()?;
        let conversion = match Conversion::of(&recipe?, first, below.as_ref().map(|it| &it.tree))? {
            Ok(conversion) => conversion,
            Err(obstacle) => return as_it_is(None, Some(obstacle)),
        };
        if conversion.depends_on_order && !first.is_empty() {
            tracing::warn!(
                "layer {number} may depend on the order of its entries, as when it has a path twice \
                 or writes through a symlink, so it keeps that order"
            );
        }
        let mut file =
            Hashing::new(BufWriter::with_capacity(1 << 16, temporary_in(registry.scratch())?));
        let written =
            conversion.write(&blob?, &mut how.watch(&mut file, (number, "packing"), None, stop))?;
        let mut blob = Descriptor::new(manifest::GZIP_LAYER, file.result());
        blob.annotations.extend([
            (estargz::TABLE_DIGEST.into(), written.table_digest.into()),
            (estargz::TAR_SIZE.into(), written.tar_size.to_string()),
        ]);
        let file = file.inner.into_inner()?;
        let how = self.send_if_missing(number, blob, file.path().into(), stop)?;
        Ok(Sent { diff_id: written.diff_id, how, obstacle: None })
    }
}
