//! Giving back the folders, mounts and images that no snapshot needs.

use std::collections::BTreeSet;

use anyhow::Context;

use crate::error::Result;
use crate::lower;
use crate::record::{Kind, Remote};
use crate::snapshots::Snapshots;

impl Snapshots {
    /// Goes on after an error, and gives the first. What failed is tried again next time.
    pub(crate) fn clean_up(&self) -> Result<()> {
        let mut outcome = Ok(());
        let leftovers = self.catalog.lock().take_leftovers();
        for folder in leftovers {
            if let Err(error) = lower::release(&folder).and_then(|()| folder.remove()) {
                self.catalog.lock().keep_leftover(folder);
                outcome = outcome.and(Err(error.into()));
            }
        }
        let mut has_removed = false;
        for part in self.images.stored()? {
            outcome = outcome.and(self.release(&part).map(|removed| has_removed |= removed));
        }
        if has_removed {
            self.images.store.prune().context("cannot prune the store")?;
        }
        outcome
    }

    /// Ends the server of the stored `part` if nothing stands on it, and removes it if no snapshot is left of
    /// it. Returns whether it was removed.
    fn release(&self, part: &Remote) -> Result<bool> {
        // Whoever has the turn is about to use the image.
        let Some(turn) = self.images.turns.try_take(&part.reference) else { return Ok(false) };
        let (mut needed, mut idle) = (BTreeSet::new(), Vec::new());
        let catalog = self.catalog.lock();
        let mut in_use = BTreeSet::new();
        for record in catalog.all().filter(|record| record.kind != Kind::Committed) {
            in_use.extend(catalog.lowers(&record.parent)?.last().map(|bottom| bottom.id));
        }
        for record in catalog.all() {
            if let Some(remote) = record.remote.as_ref().filter(|it| it.reference == turn.name) {
                needed.insert(remote.layers);
                if remote.layers == part.layers && !in_use.contains(&record.id) {
                    idle.push(catalog.folder(record.id));
                }
            }
        }
        drop(catalog);
        idle.iter().try_for_each(lower::release_lazy)?;
        Ok(self.images.remove_unless(&turn, part, &needed)?)
    }
}
