//! Folding the upper layer into the topmost lower one.
//!
//! An apply first checks everything. It then stages its copies and adds the new names, which is
//! where a disk can fill, and which it undoes on a failure. Last it replaces and deletes by renames.
//!
//! The lower layer changes only under names that the upper one covers, and an upper entry goes only
//! once the lower layer says the same and is on the disk. So the merged view is the same at every
//! step, and a second run finishes what a first one left.

mod attributes;
mod detach;
mod fold;
mod obstacles;
mod plan;
mod refusals;
mod sites;
mod spelling;
mod temporary;
mod transfer;
mod tree;
mod turn;

use std::path::Path;

use plyfs_layer_index::host::Handle;
use plyfs_layer_index::{Error, Result};
use rustix::io::Errno;

use self::fold::Fold;
use self::turn::Turn;
use crate::changes::Change;
use crate::overlay::Overlay;
use crate::tree::{Cause, News};
use crate::upper::Upper;

impl Overlay {
    /// Moves the changes into the topmost lower folder, empties the upper layer, and returns what
    /// they were. Lower files are replaced, never written, since they may be links into a cache.
    /// All requests wait meanwhile, and the files that the client holds stay valid.
    ///
    /// It applies nothing, and fails with `ECANCELED`, if that would overwrite a change made to the
    /// lower folder since the view took an entry, or if the upper layer was made over another folder.
    pub fn apply(&self) -> Result<Vec<Change>> {
        self.apply_with(false)
    }

    /// As [`apply`](Self::apply). With `force`, it overwrites later changes.
    pub fn apply_with(&self, force: bool) -> Result<Vec<Change>> {
        let _turn = Turn::take([self.apply_target()?.duplicate()?])?;
        let folder = self.lower_path();
        let apply = |news: &mut News| apply_all(&[self], folder, force, news);
        Ok(self.with_requests_held(apply)?.pop().unwrap_or_default())
    }

    /// Applies all of `overlays` or none, and returns the changes of each. Messages name what is in
    /// `folder` by relative paths, and a move into or out of it is a deletion and an addition.
    pub fn apply_together(
        overlays: Vec<Self>,
        folder: &Path,
        force: bool,
    ) -> Result<Vec<Vec<Change>>> {
        let places = overlays.iter().map(Self::changed_folder).collect::<Result<Vec<_>>>()?;
        let _turn = Turn::take(places.into_iter().flatten())?;
        apply_all(&Vec::from_iter(&overlays), folder, force, &mut News::default())
    }

    fn apply_target(&self) -> Result<&Handle> {
        let why = "there is no lower folder to apply to, and an image cannot change; use commit";
        self.writable_upper()?;
        self.apply_target.as_ref().ok_or_else(|| Error::because(Errno::INVAL, why))
    }

    fn writable_upper(&self) -> Result<&Upper> {
        self.change(|_| Ok(())).and_then(|()| self.upper())
    }

    fn lower_path(&self) -> &Path {
        self.recorder.lowers.first().map_or(Path::new(""), |top| top)
    }
}

fn apply_all(
    overlays: &[&Overlay],
    folder: &Path,
    force: bool,
    news: &mut News,
) -> Result<Vec<Vec<Change>>> {
    let (mut lists, mut surveys, mut conflicts) = (Vec::new(), Vec::new(), Vec::new());
    for overlay in overlays {
        let root = overlay.lower_path();
        let is_replaced = overlay.check_folder()?;
        let changes = overlay.changes_unheld()?.with_border(folder.strip_prefix(root).ok());
        let survey = changes.survey(changes.records().started, false)?;
        conflicts.extend(is_replaced.then(|| root.to_owned()));
        conflicts.extend(survey.conflicts.iter().map(|path| root.join(path)));
        lists.push(changes.list()?);
        surveys.push(survey);
    }
    if !force {
        refusals::for_conflicts(&conflicts, folder)?;
    }
    let mut folds = Vec::new();
    for (overlay, survey) in overlays.iter().zip(surveys) {
        overlay.change(|upper| overlay.detach_upper(upper))?;
        overlay.hold_upper_files(news)?;
        folds.push(Fold::plan(overlay, survey)?);
    }
    obstacles::refuse_overlaps(&folds)?;
    let mut outcome = fold::carry_out(&mut folds);
    // Also after a failure, since some files may have moved.
    for overlay in overlays {
        outcome = outcome.and(overlay.rebind(Cause::Applied, news));
    }
    outcome.map(|()| lists)
}
