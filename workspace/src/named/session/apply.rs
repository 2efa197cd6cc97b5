//! Applying a workspace's changes, or chosen ones.
//!
//! They are merged and copied into a draft, which is applied as any upper is. Its intent is written
//! first, so that whoever opens the workspace after a crash finishes the apply.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plyfs_host::{remove_tree, sync_folder};
use plyfs_overlay::{Bases, ChangeSet, Part, Pause, Settlement, Timestamp};
use serde::{Deserialize, Serialize};

use super::Session;
use super::layers::sync;
use crate::named::journal::{self, Action, Layer, Step, Summary};
use crate::named::lineage::leave_note;
use crate::named::protocol::{Answer, Applied, Conflicts};
use crate::named::store::save;
use crate::partial::{draft_in, is_half_applied};
use crate::{Held, Selection, Text};

const DRAFT: &str = "applying";
const INTENT: &str = "applying/intent";

pub(super) struct How {
    pub force: bool,
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize)]
struct Intent {
    paths: Selection,
    reverse: Layer,
    summary: Summary,
    /// Relative to the layers' root.
    merged: Vec<Text>,
    /// When it began, in seconds since 1970.
    time: u64,
}

impl Session {
    pub(super) fn apply(
        &mut self,
        pause: &mut Pause<'_>,
        paths: Selection,
        how: How,
    ) -> Result<Answer> {
        let folder = self.workspace.folder();
        ensure!(
            self.workspace.has_its_folder()? || how.force,
            "applied nothing, since {folder:?} is no longer the folder that the workspace was made \
             over; move that one back, or apply to this one with --force"
        );
        let _turn = self.workspace.store.lock_applies()?;
        let (changes, set) = (self.list_chosen(&paths)?, self.changes()?);
        let chosen = paths.in_layer(self.root(), folder);
        let (settled, clashes) = self.settle_all(&set, &chosen, how.force)?;
        if !clashes.is_empty() {
            return Ok(Answer::Conflicts(Conflicts(self.as_listed(&clashes))));
        }
        let merges =
            settled.iter().filter(|(_, (how, _))| matches!(how, Settlement::Merged { .. }));
        let merges = BTreeSet::from_iter(merges.map(|(path, _)| path.clone()));
        let merged = self.as_listed(&merges);
        if how.dry_run || self.layers().is_empty() {
            return Ok(Answer::Applied(Applied { changes, merged }));
        }
        let prepared = self.prepare(&set, Part::Only(&chosen, &settled), (paths, &merges));
        let outcome = prepared.context("applied nothing").and_then(|intent| {
            let drafts = self.drafts();
            let applied =
                drafts.apply(how.force).or_else(|error| match is_half_applied(&drafts)? {
                    true => drafts.apply(how.force),
                    false => Err(error),
                });
            Ok((applied?, intent))
        });
        let (changes, intent) = outcome.or_else(|error| self.abandon().and(Err(error)))?;
        // A command that is still running has seen these, and may write them again.
        for path in changes.paths().filter(|_| !self.running.is_empty()) {
            let whole = self.workspace.folder().join(path);
            let inner = whole.strip_prefix(self.root())?;
            if !settled.contains_key(inner) {
                self.overlay.note_applied(inner);
            }
        }
        self.conclude(pause, intent)?;
        Ok(Answer::Applied(Applied { changes, merged }))
    }

    pub(super) fn finish_interrupted_apply(&mut self, pause: &mut Pause<'_>) -> Result<()> {
        let intent: Intent = match fs::read(self.workspace.path(INTENT)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return self.abandon(),
            text => serde_json::from_slice(&text?).context("cannot read an interrupted apply")?,
        };
        if self.workspace.steps()?.iter().any(|step| step.reverse() == Some(&intent.reverse)) {
            return self.remove_draft();
        }
        let _turn = self.workspace.store.lock_applies()?;
        if let Err(error) = self.workspace.has_its_folder().and_then(|_| self.drafts().apply(false))
        {
            self.notes.push(format!(
                "an interrupted apply cannot be finished, and the workspace keeps its changes: {error:#}"
            ));
            return self.abandon();
        }
        self.notes.push("an interrupted apply has been finished".into());
        self.conclude(pause, intent)
    }

    fn as_listed(&self, paths: &BTreeSet<PathBuf>) -> Vec<Text> {
        let listed = paths.iter().map(|path| self.root().join(path)).map(|whole| {
            let inner = whole.strip_prefix(self.workspace.folder()).unwrap_or(&whole);
            Text::new(if inner.as_os_str().is_empty() { Path::new(".") } else { inner })
        });
        listed.collect()
    }

    fn drafts(&self) -> Held {
        let layers = vec![draft_in(&self.workspace.path(DRAFT), &self.config)];
        Held { folder: self.workspace.folder().into(), layers }
    }

    fn prepare(
        &self,
        set: &ChangeSet<'_>,
        part: Part<'_>,
        (paths, merged): (Selection, &BTreeSet<PathBuf>),
    ) -> Result<Intent> {
        let (drafts, home) = (self.drafts(), self.workspace.path(DRAFT));
        remove_tree(&home)?;
        sync(&home, set.write_layer(&drafts.layers[0], part)?)?;
        let drafted = ChangeSet::open(&drafts.layers[0])?;
        let reverse = self.write_layer(&drafted, Part::Reverse, self.next_layer("-reverse"))?;
        let (summary, merged) =
            (Summary::of(&drafts.list()?), merged.iter().map(Text::new).collect());
        let intent = Intent { paths, reverse, summary, merged, time: journal::now() };
        save(&intent, &home.join("new"), &self.workspace.path(INTENT)).map(|()| intent)
    }

    /// The real files have the changes, so the workspace lets go of them.
    fn conclude(&mut self, pause: &mut Pause<'_>, intent: Intent) -> Result<()> {
        let step = match self.step_of(intent) {
            Ok(step) => step,
            // The view is right without it, and the workspace must stay usable.
            Err(error) => {
                self.notes.push(format!("the changes are applied, but that is no step: {error:#}"));
                return self.abandon();
            }
        };
        // The view is to meet the new real files, and not the events of their coming.
        self.overlay.catch_up()?;
        // No later step may come before the next holder has finished this one.
        self.is_usable = false;
        self.move_to(pause, &step)?;
        self.remove_draft()
    }

    fn step_of(&self, Intent { paths, reverse, summary, merged, time }: Intent) -> Result<Step> {
        let home = self.workspace.store.layer(&reverse.name);
        let layer = draft_in(&home, &self.config);
        Bases::take_now(&layer, Timestamp { seconds: time as i64, nanoseconds: 0 })?;
        // An undo is not to take the user's own edits out of these again.
        let merged = Vec::from_iter(merged.iter().map(|path| path.to_path_buf()));
        self.changes()?.record_as_originals(&layer, &merged)?;
        sync(&home.join("work"), Default::default())?;
        let chosen = paths.in_layer(self.root(), self.workspace.folder());
        let mut step = self.next_step(Action::Apply { paths: paths.clone(), reverse });
        leave_note(&self.workspace, &self.workspace.steps()?, &step.id, &paths)?;
        step.layers = match paths.is_all() {
            true => Vec::new(),
            false => self.write_stack(&self.changes()?, Part::Unapplied(&chosen))?,
        };
        (step.summary, step.serial) = (Some(summary), step.serial + 1);
        Ok(step)
    }

    fn abandon(&self) -> Result<()> {
        self.remove_draft()?;
        Ok(remove_tree(&self.workspace.store.layer(&self.next_layer("-reverse")))?)
    }

    fn remove_draft(&self) -> Result<()> {
        let home = self.workspace.path(DRAFT);
        // First, so that no part of a draft is ever applied.
        match fs::remove_file(self.workspace.path(INTENT)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.and_then(|()| sync_folder(&home))?,
        }
        remove_tree(&home).with_context(|| format!("cannot remove {home:?}"))
    }
}
