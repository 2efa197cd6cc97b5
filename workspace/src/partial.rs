//! Applying or discarding chosen paths of uppers, which may be mounted.
//!
//! The chosen changes are copied into a draft, which is applied as any upper is. Only then do they
//! leave their own upper, so the view is the same throughout.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plyfs_host::remove_tree;
use plyfs_overlay::{Bases, Config, Dropped, Overlay, Part, Paths, Pause, Settlements};

use crate::{Held, Listing, Review, Selection};

/// Where a work folder holds a draft.
const DRAFT: &str = "applying";

/// `overlays` are those of the layers of `held`.
pub fn discard(held: &Held, overlays: &[&Overlay], chosen: &Selection) -> Result<Listing> {
    let (mut pauses, listing) = begin(held, overlays, chosen)?;
    for (pause, paths) in &mut pauses {
        pause.drop_paths(paths, Dropped::Discarded)?;
    }
    Ok(listing)
}

/// `overlays` are those of the layers of `held`. `force` overrides conflicts.
pub fn apply(
    held: &Held,
    overlays: &[&Overlay],
    chosen: &Selection,
    force: bool,
) -> Result<Listing> {
    let (mut pauses, listing) = begin(held, overlays, chosen)?;
    let drafts = drafts_of(held);
    let mut layers = pauses.iter().zip(&drafts.layers);
    let applied = layers
        .try_for_each(|((pause, paths), draft)| {
            let part = Part::Only(paths, &Settlements::new());
            pause.changes()?.write_layer(draft, part).context("applied nothing")?;
            sync_draft(draft)
        })
        .and_then(|()| drafts.apply(force));
    if applied.is_ok() || !is_half_applied(&drafts)? {
        remove(held)?;
    }
    applied?;
    for (pause, paths) in &mut pauses {
        pause.drop_paths(paths, Dropped::Applied)?;
    }
    Ok(listing)
}

/// Finishes an apply of chosen paths that was interrupted. Their upper still holds those changes.
pub fn finish_interrupted(held: &Held, force: bool) -> Result<()> {
    let drafts = drafts_of(held);
    if is_half_applied(&drafts)? {
        drafts.apply(force).context("cannot finish an earlier apply, which was interrupted")?;
        remove(held)?;
    }
    Ok(())
}

fn begin<'a>(
    held: &Held,
    overlays: &[&'a Overlay],
    chosen: &Selection,
) -> Result<(Vec<(Pause<'a>, Paths)>, Listing)> {
    let (mut pauses, mut sets) = (Vec::new(), Vec::new());
    for (overlay, layer) in overlays.iter().zip(&held.layers) {
        let root = held.root_of(layer);
        pauses.push((overlay.pause()?, chosen.in_layer(root, &held.folder)));
    }
    finish_interrupted(held, false).and_then(|()| remove(held))?;
    for ((pause, _), layer) in pauses.iter().zip(&held.layers) {
        sets.push((pause.changes()?, held.root_of(layer)));
    }
    let listing = Review::list(chosen).show(sets, &held.folder)?.changes;
    chosen.require_changes(&listing, &held.folder)?;
    pauses.iter_mut().try_for_each(|(pause, _)| pause.detach())?;
    Ok((pauses, listing))
}

/// An upper in `home` over the lowers of `config`, which only an apply opens.
pub(crate) fn draft_in(home: &Path, config: &Config) -> Config {
    let mut draft = config.writing_to(home);
    (draft.live_lowers, draft.keeps_originals, draft.index) = (false, false, false);
    (draft.volatile, draft.client_ids) = (false, Default::default());
    draft
}

/// An apply that a power cut interrupts is finished from the draft.
fn sync_draft(draft: &Config) -> Result<()> {
    draft.upper.iter().try_for_each(|upper| Ok(plyfs_overlay::sync_tree(upper)?))
}

fn home_of(layer: &Config) -> PathBuf {
    layer.work.clone().unwrap_or_default().join(DRAFT)
}

fn drafts_of(held: &Held) -> Held {
    let layers = held.layers.iter().map(|layer| draft_in(&home_of(layer), layer)).collect();
    Held { folder: held.folder.clone(), layers }
}

pub(crate) fn is_half_applied(drafts: &Held) -> Result<bool> {
    let mut is_half = false;
    for draft in &drafts.layers {
        for folder in draft.upper.iter().chain(&draft.work) {
            if !folder.try_exists()? {
                return Ok(false);
            }
        }
        is_half |= Bases::is_half_applied(draft)?;
    }
    Ok(is_half)
}

fn remove(held: &Held) -> Result<()> {
    for home in held.layers.iter().filter(|layer| layer.work.is_some()).map(home_of) {
        remove_tree(&home).with_context(|| format!("cannot remove {home:?}"))?;
    }
    Ok(())
}
