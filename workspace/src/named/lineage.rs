//! Which earlier state of a workspace the real files stem from.
//!
//! Two forks share the changes from before they parted. Once one has applied those, a merge in the
//! other must start from that shared state, and not from the real file that both began with. So each
//! apply leaves a note of the states that it stems from.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::journal::{Action, Step};
use super::store::{Workspace, names_in, owner_of, save};
use crate::Selection;

/// A state that another stems from.
#[derive(Serialize, Deserialize)]
struct Ancestor {
    id: String,
    number: usize,
    /// At these paths it owes nothing to the states before it.
    drops: Option<Selection>,
}

#[derive(Serialize, Deserialize)]
struct Note {
    paths: Selection,
    /// Newest first.
    ancestors: Vec<Ancestor>,
}

pub(super) struct Lineage<'a> {
    folder: &'a Path,
    ancestors: Vec<Ancestor>,
    notes: Vec<Note>,
}

impl<'a> Lineage<'a> {
    pub(super) fn of(workspace: &'a Workspace, steps: &[Step]) -> Result<Self> {
        let (folder, mut notes) = (workspace.store.notes(), Vec::new());
        let first = steps.first().map(|step| owner_of(&step.id));
        for name in names_in(&folder)? {
            if name.to_str().filter(|name| name.ends_with(".json")).map(owner_of) == first {
                let path = folder.join(name);
                let note = fs::read(&path).and_then(|text| Ok(serde_json::from_slice(&text)?));
                notes.push(note.with_context(|| format!("cannot read {path:?}"))?);
            }
        }
        Ok(Self { folder: workspace.folder(), ancestors: ancestors(steps), notes })
    }

    pub(super) fn has_notes(&self) -> bool {
        !self.notes.is_empty()
    }

    /// The number of the newest step whose version of the absolute `path` a fork has carried on, and
    /// applied.
    pub(super) fn shared_step(&self, path: &Path) -> Option<usize> {
        let notes = self.notes.iter().filter(|note| self.covers(&note.paths, path));
        let theirs: Vec<_> = notes.flat_map(|note| self.at(&note.ancestors, path)).collect();
        let mut ours = self.at(&self.ancestors, path).iter();
        ours.find(|ours| theirs.iter().any(|theirs| theirs.id == ours.id)).map(|it| it.number)
    }

    fn at<'b>(&self, ancestors: &'b [Ancestor], path: &Path) -> &'b [Ancestor] {
        let drops = |it: &Ancestor| it.drops.as_ref().is_some_and(|paths| self.covers(paths, path));
        &ancestors[..ancestors.iter().position(drops).unwrap_or(ancestors.len())]
    }

    fn covers(&self, paths: &Selection, path: &Path) -> bool {
        paths.is_all() || paths.paths().any(|chosen| path.starts_with(self.folder.join(chosen)))
    }
}

/// Says that `paths` of the state after `steps` are real now. `id` is that of the apply's step.
pub(super) fn leave_note(
    workspace: &Workspace,
    steps: &[Step],
    id: &str,
    paths: &Selection,
) -> Result<()> {
    let Some(first) = steps.first() else { return Ok(()) };
    // Relatives have their first step in common.
    let path = workspace.store.notes().join(format!("{}-{id}", owner_of(&first.id)));
    let note = Note { paths: paths.clone(), ancestors: ancestors(steps) };
    save(&note, &path, &path.with_extension("json"))
}

fn ancestors(mut steps: &[Step]) -> Vec<Ancestor> {
    let mut found = Vec::new();
    while let [earlier @ .., step] = steps {
        let drops = match &step.action {
            Action::Apply { paths, .. } | Action::Discard { paths } => Some(paths.clone()),
            _ => None,
        };
        found.push(Ancestor { id: step.id.clone(), number: step.number, drops });
        steps = match step.action {
            Action::Undo { to } => match earlier.split_at_checked(to) {
                // An undo across an apply starts afresh from the real files.
                Some((kept, undone)) if undone.iter().all(|it| it.reverse().is_none()) => kept,
                _ => &[],
            },
            _ => earlier,
        };
    }
    found
}
