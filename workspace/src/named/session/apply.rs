//! Applying a workspace's changes, or chosen ones.
//!
//! They are merged and copied into a draft, which is applied as any upper is. Its intent is written
//! first, so that whoever opens the workspace after a crash finishes the apply.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plyfs_host::remove_tree;
use plyfs_overlay::{
    Bases, ChangeSet, Part, Paths, Pause, Settlement, Settlements, Side, Timestamp,
};
use serde::{Deserialize, Serialize};

use super::Session;
use super::layers::sync;
use crate::named::journal::{Action, Layer, Step, Summary};
use crate::named::lineage::{Lineage, leave_note};
use crate::named::merge::{Version, settle};
use crate::named::protocol::{Answer, Applied, Conflicts};
use crate::named::store::sync_folder;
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
        let (settled, conflicts) = self.settle_all(&set, &chosen, how.force)?;
        if !conflicts.0.is_empty() {
            return Ok(Answer::Conflicts(conflicts));
        }
        let merged =
            settled.iter().filter(|(_, (how, _))| matches!(how, Settlement::Merged { .. }));
        let mut merged = Vec::from_iter(merged.map(|(path, _)| self.as_listed(path)));
        merged.sort_by(|a, b| a.cmp(b));
        if how.dry_run || self.layers().is_empty() {
            return Ok(Answer::Applied(Applied { changes, merged }));
        }
        let prepared = self.prepare(&set, Part::Only(&chosen, &settled), paths);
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

    /// With `force`, the workspace wins where the two sides clash.
    fn settle_all(
        &self,
        set: &ChangeSet<'_>,
        chosen: &Paths,
        force: bool,
    ) -> Result<(Settlements, Conflicts)> {
        let steps = self.workspace.steps()?;
        let lineage = Lineage::of(&self.workspace, &steps)?;
        let (mut settled, mut conflicts) = (Settlements::new(), Vec::new());
        for path in set.conflicts(Timestamp::now())?.into_iter().filter(|path| chosen.covers(path))
        {
            // Before the file is read, so that a later change to it stops the apply.
            let basis = set.basis(&path)?;
            let shared =
                lineage.shared_step(&self.root().join(&path)).map(|number| &steps[number - 1]);
            let settlement = self
                .settle(set, &path, shared)
                .with_context(|| format!("cannot merge {path:?}"))?;
            match settlement.or(force.then_some(Settlement::Ours)) {
                Some(settlement) => _ = settled.insert(path, (settlement, basis)),
                None => conflicts.push(self.as_listed(&path)),
            }
        }
        Ok((settled, Conflicts(conflicts)))
    }

    /// `shared` is a step whose version of `path` the real one stems from, if that step had one.
    fn settle(
        &self,
        set: &ChangeSet<'_>,
        path: &Path,
        shared: Option<&Step>,
    ) -> Result<Option<Settlement>> {
        let mut base = set.original(path)?.map(Version::from);
        if let Some(step) = shared {
            let then = self.between(&[], &step.layers)?;
            if then.tree(Side::After).resolve(path)?.is_some_and(|(entry, _)| entry.is_sealed()) {
                base = Version::read(&then, Side::After, path)?;
            }
        }
        // Nothing says what those were at the start.
        let has_same_extras = set.has_same_owner_and_xattrs(path)?;
        let Some(base) = base.filter(|_| has_same_extras) else {
            return Ok(None);
        };
        let sides =
            Version::read(set, Side::After, path)?.zip(Version::read(set, Side::Before, path)?);
        Ok(sides.and_then(|(ours, theirs)| settle(&base, &ours, &theirs)))
    }

    fn as_listed(&self, path: &Path) -> Text {
        let whole = self.root().join(path);
        let inner = whole.strip_prefix(self.workspace.folder()).unwrap_or(&whole);
        Text::new(if inner.as_os_str().is_empty() { Path::new(".") } else { inner })
    }

    fn drafts(&self) -> Held {
        let layers = vec![draft_in(&self.workspace.path(DRAFT), &self.config)];
        Held { folder: self.workspace.folder().into(), layers }
    }

    fn prepare(&self, set: &ChangeSet<'_>, part: Part<'_>, paths: Selection) -> Result<Intent> {
        let (drafts, home) = (self.drafts(), self.workspace.path(DRAFT));
        remove_tree(&home)?;
        sync(&home, set.write_layer(&drafts.layers[0], part)?)?;
        let drafted = ChangeSet::open(&drafts.layers[0])?;
        let reverse = self.write_layer(&drafted, Part::Reverse, self.next_layer("-reverse"))?;
        let intent = Intent { paths, reverse, summary: Summary::of(&drafts.list()?) };
        let mut file = File::create(home.join("new"))?;
        file.write_all(&serde_json::to_vec(&intent)?).and_then(|()| file.sync_all())?;
        fs::rename(home.join("new"), self.workspace.path(INTENT))?;
        Ok(sync_folder(&home).map(|()| intent)?)
    }

    /// The real files have the changes, so the workspace lets go of them.
    fn conclude(&mut self, pause: &mut Pause<'_>, intent: Intent) -> Result<()> {
        // Until the step counts, only the intent says what has happened.
        self.is_usable = false;
        let Intent { paths, reverse, summary } = intent;
        let home = self.workspace.store.layer(&reverse.name);
        Bases::take_now(&draft_in(&home, &self.config))?;
        sync(&home.join("work"), Default::default())?;
        let chosen = paths.in_layer(self.root(), self.workspace.folder());
        let mut step = self.next_step(Action::Apply { paths: paths.clone(), reverse });
        leave_note(&self.workspace, &self.workspace.steps()?, &step.id, &paths)?;
        step.layers = match paths.is_all() {
            true => Vec::new(),
            false => self.write_stack(&self.changes()?, Part::Unapplied(&chosen))?,
        };
        (step.summary, step.serial) = (Some(summary), step.serial + 1);
        // The view is to meet the new real files, and not the events of their coming.
        self.overlay.catch_up()?;
        self.move_to(pause, &step)?;
        self.remove_draft()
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
