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
mod locks;
mod name_clashes;
mod obstacles;
mod phases;
mod plan;
mod refusals;
mod sites;
mod temporary;
mod transfer;
mod tree;

use std::path::Path;

use plyfs_layer_index::Result;

pub(crate) use self::attributes::make_transparent;
use self::locks::FolderLocks;
use self::obstacles::refuse_overlaps;
use self::phases::{Apply, carry_out};
use crate::changes::{Change, ChangeSet, Unused};
use crate::copy_up::Writer;
use crate::overlay::Overlay;
use crate::tree::{Cause, Reports};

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
        let (writer, _turn) = (self.writer()?, self.turn.lock());
        let _locks = FolderLocks::take([self.recorder.top_lower()?.duplicate()?])?;
        let apply =
            |reports: &mut Reports| apply_all(&[writer], writer.lower_path(), force, reports);
        Ok(self.tree.while_frozen(apply)?.pop().unwrap_or_default())
    }

    /// Applies all of `overlays` or none, and returns the changes of each. Messages name what is in
    /// `folder` by relative paths, and a move into or out of it is a deletion and an addition.
    pub fn apply_together(
        overlays: Vec<Self>,
        folder: &Path,
        force: bool,
    ) -> Result<Vec<Vec<Change>>> {
        let writers = overlays.iter().map(Self::writer).collect::<Result<Vec<_>>>()?;
        let places = writers.iter().map(Writer::changed_folder).collect::<Result<Vec<_>>>()?;
        let _locks = FolderLocks::take(places.into_iter().flatten())?;
        apply_all(&writers, folder, force, &mut Reports::default())
    }
}

impl Writer<'_> {
    fn lower_path(&self) -> &Path {
        self.recorder.lowers().first().map_or(Path::new(""), |top| top)
    }
}

fn apply_all(
    writers: &[Writer<'_>],
    folder: &Path,
    force: bool,
    reports: &mut Reports,
) -> Result<Vec<Vec<Change>>> {
    let (mut lists, mut surveys, mut conflicts) = (Vec::new(), Vec::new(), Vec::new());
    for writer in writers {
        let root = writer.lower_path();
        let is_replaced = writer.check_folder()?;
        let changes = ChangeSet::of_tree(writer.tree)?.with_border(folder.strip_prefix(root).ok());
        let survey = changes.survey(changes.records().started, Unused::Skip)?;
        conflicts.extend(is_replaced.then(|| root.to_owned()));
        conflicts.extend(survey.conflicts.iter().map(|path| root.join(path)));
        lists.push(changes.list()?);
        surveys.push(survey);
    }
    if !force {
        refusals::for_conflicts(&conflicts, folder)?;
    }
    let mut applies = Vec::new();
    for (writer, survey) in writers.iter().zip(surveys) {
        writer.detach_upper().map_err(|error| writer.upper.explain(error))?;
        writer.tree.hold_upper_files(reports)?;
        applies.push(Apply::plan(*writer, survey)?);
    }
    refuse_overlaps(&applies)?;
    let mut outcome = carry_out(&mut applies);
    // Also after a failure, since some files may have moved.
    for writer in writers {
        outcome = outcome.and(writer.tree.rebind(Cause::Applied, reports));
    }
    outcome.map(|()| lists)
}
