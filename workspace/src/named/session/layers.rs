//! Writing a workspace's layers, and keeping its stack of them short.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use plyfs_host::{remove_tree, sync_folder, sys};
use plyfs_overlay::{ChangeSet, LayerSize, Part, sync_tree};

use super::Session;
use crate::named::journal::Layer;

/// A lookup may have to ask every layer, so past this many some are merged into one.
const MOST_LAYERS: usize = 12;
/// Merging fewer would soon be needed again.
const FEWEST_MERGED: usize = 5;
/// What an entry costs to copy, as a number of bytes.
const COST_OF_ENTRY: u64 = 32 << 10;
/// For more entries than this, one sync of the whole filesystem is quicker than one for each.
const MOST_SINGLE_SYNCS: u64 = 64;

impl Session {
    /// Until a step names it, a layer of this name is only what a crash has left.
    pub(super) fn next_layer(&self, purpose: &str) -> String {
        let serial = self.journal.last.as_ref().map_or(0, |step| step.serial) + 1;
        format!("{}-{serial}{purpose}", self.workspace.header.id)
    }

    /// Writes and syncs a layer. One that could not be finished takes no space.
    pub(super) fn write_layer(
        &self,
        set: &ChangeSet<'_>,
        part: Part<'_>,
        name: String,
    ) -> Result<Layer> {
        let home = self.workspace.store.layer(&name);
        let write = || -> Result<_> {
            remove_tree(&home)?;
            let size = set.write_layer(&self.config.writing_to(&home), part)?;
            let layer = Layer { name, entries: size.entries, bytes: size.bytes };
            if !matches!(part, Part::Reverse) {
                self.between(&[], std::slice::from_ref(&layer))?.keep_originals()?;
            }
            sync(&home, size).map(|()| layer)
        };
        write().or_else(|error| remove_tree(&home).context("cannot remove a layer").and(Err(error)))
    }

    /// The stack that holds `part` of `set` and nothing else.
    pub(super) fn write_stack(&self, set: &ChangeSet<'_>, part: Part<'_>) -> Result<Vec<Layer>> {
        let layer = self.write_layer(set, part, self.next_layer("-flat"))?;
        if layer.entries == 0 {
            remove_tree(&self.workspace.store.layer(&layer.name))?;
            return Ok(Vec::new());
        }
        Ok(vec![layer])
    }

    /// The present state, in a stack that has room for one more layer.
    pub(super) fn with_room(&self) -> Vec<Layer> {
        let layers = self.layers();
        let Some(Range { start, end }) = cheapest_to_merge(layers) else { return layers.into() };
        let set = self.between(&layers[end..], &layers[start..]);
        match set.and_then(|set| self.write_stack(&set, Part::All)) {
            Ok(merged) => [&layers[..start], &merged, &layers[end..]].concat(),
            Err(error) => {
                tracing::warn!("cannot merge layers, so lookups get slower: {error:#}");
                layers.into()
            }
        }
    }
}

/// The neighbours that cost least to copy for each layer that goes.
fn cheapest_to_merge(layers: &[Layer]) -> Option<Range<usize>> {
    let count = Some(layers.len()).filter(|&count| count >= MOST_LAYERS)?;
    let runs =
        (0..count).flat_map(|start| (start + FEWEST_MERGED..=count).map(move |end| start..end));
    runs.min_by_key(|run| {
        let costs = layers[run.clone()].iter().map(|it| it.bytes + it.entries * COST_OF_ENTRY);
        costs.sum::<u64>() / (run.len() as u64 - 1)
    })
}

/// Puts the folder `home` on the disk, with all in it and with its own name.
pub(super) fn sync(home: &Path, size: LayerSize) -> Result<()> {
    let synced = match size.entries > MOST_SINGLE_SYNCS {
        true => sys::sync_filesystem(home),
        false => sync_tree(home).and_then(|()| home.parent().map_or(Ok(()), sync_folder)),
    };
    synced.with_context(|| format!("cannot sync {home:?}"))
}

#[test]
fn a_large_layer_is_not_copied_again_for_small_steps() {
    let layer = |entries| Layer { name: String::new(), entries, bytes: 0 };
    let (mut layers, mut copied) = (vec![layer(1_000_000)], 0);
    for _ in 0..500 {
        if let Some(run) = cheapest_to_merge(&layers) {
            let entries = layers[run.clone()].iter().map(|layer| layer.entries).sum();
            copied += entries;
            layers.splice(run, [layer(entries)]);
        }
        layers.insert(0, layer(1));
        assert!(layers.len() <= MOST_LAYERS);
    }
    assert!(copied < 500 * 10, "{copied} entries were copied");
}
