//! Finding what each of a workspace's conflicts started from, and settling them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plyfs_overlay::{ChangeSet, Paths, Settlement, Settlements, Side, Timestamp};

use super::Session;
use crate::named::journal::Step;
use crate::named::lineage::Lineage;
use crate::named::merge::{Version, settle};

impl Session {
    /// Also returns the paths that clash. With `force`, the workspace wins there.
    pub(super) fn settle_all(
        &self,
        set: &ChangeSet<'_>,
        chosen: &Paths,
        force: bool,
    ) -> Result<(Settlements, BTreeSet<PathBuf>)> {
        let steps = self.workspace.steps()?;
        let lineage = Lineage::of(&self.workspace, &steps)?;
        let (mut settled, mut clashes, mut pending) =
            (Settlements::new(), BTreeSet::new(), conflicts(set)?);
        pending.retain(|path| chosen.covers(path));
        while let Some(path) = pending.pop() {
            if settled.contains_key(&path) || clashes.contains(&path) {
                continue;
            }
            // Before the file is read, so that a later change to it stops the apply.
            let basis = set.basis(&path)?;
            let found = self
                .shared_version(&lineage, &steps, &path)
                .and_then(|shared| settle_one(set, &path, shared));
            let Some(settlement) = found
                .with_context(|| format!("cannot merge {path:?}"))?
                .or(force.then_some(Settlement::Ours))
            else {
                clashes.insert(path);
                continue;
            };
            // A real folder that is to go was made after the workspace's own, so none of it was judged.
            let is_dir =
                |side| anyhow::Ok(set.metadata(side, &path)?.is_some_and(|it| it.is_dir()));
            if !force && is_dir(Side::Before)? && !is_dir(Side::After)? {
                pending.extend(set.names(Side::Before, &path)?.iter().map(|name| path.join(name)));
            }
            settled.insert(path, (settlement, basis));
        }
        Ok((settled, clashes))
    }

    /// Makes a patch of `set` show what a merge would take from the workspace.
    pub(super) fn start_from_shared(&self, set: &mut ChangeSet<'_>) -> Result<()> {
        let steps = self.workspace.steps()?;
        let lineage = Lineage::of(&self.workspace, &steps)?;
        for path in if lineage.has_notes() { conflicts(set)? } else { Vec::new() } {
            if let Some(Version::Small(original)) = self.shared_version(&lineage, &steps, &path)? {
                set.set_original(path, original);
            }
        }
        Ok(())
    }

    /// What the workspace had at `path` in a step that a fork has carried on and applied.
    fn shared_version(
        &self,
        lineage: &Lineage<'_>,
        steps: &[Step],
        path: &Path,
    ) -> Result<Option<Version>> {
        let Some(number) = lineage.shared_step(&self.root().join(path)) else { return Ok(None) };
        let then = self.between(&[], &steps[number - 1].layers)?;
        match then.tree(Side::After).resolve(path)? {
            Some((entry, _)) if entry.is_sealed() => Version::read(&then, Side::After, path),
            _ => Ok(None),
        }
    }
}

fn conflicts(set: &ChangeSet<'_>) -> Result<Vec<PathBuf>> {
    Ok(set.conflicts(Timestamp::now())?)
}

fn settle_one(
    set: &ChangeSet<'_>,
    path: &Path,
    shared: Option<Version>,
) -> Result<Option<Settlement>> {
    let Some(base) = shared.or(set.original(path)?.map(Version::Small)) else { return Ok(None) };
    // Nothing says what those were at the start.
    if !set.has_same_owner_and_xattrs(path)? {
        return Ok(None);
    }
    let sides = Version::read(set, Side::After, path)?.zip(Version::read(set, Side::Before, path)?);
    Ok(sides.and_then(|(ours, theirs)| settle(path, &base, &ours, &theirs)))
}
