//! Going to another state: undo, discard and fork, and looking at the way between two states.
//!
//! An apply changes the real files under all earlier states. So those are shown over its reverse
//! layer, which holds what it replaced.

use anyhow::{Context, Result, ensure};
use plyfs_overlay::{Part, Pause};

use super::Session;
use crate::named::journal::{Action, Layer, Step, Summary};
use crate::named::protocol::Ended;
use crate::{Listing, Review, Selection, Shown};

impl Session {
    /// Without `to`, it takes back the last step that changed the view.
    pub(super) fn undo(&mut self, pause: &mut Pause<'_>, to: Option<usize>) -> Result<Ended> {
        let steps = self.workspace.steps()?;
        let to = to.or_else(|| steps.iter().rposition(Step::changes_view));
        let to = to.context("no step has changed anything, so there is nothing to undo")?;
        self.require_step(to, 0)?;
        let mut step = self.next_step(Action::Undo { to });
        let reverses = reverses_after(&steps, to);
        step.layers = state_after(&steps, to);
        if !reverses.is_empty() {
            let mut set = self.between(&[], &step.layers)?;
            self.homes(&reverses).iter().try_for_each(|home| set.prefer_records_of(home))?;
            (step.layers, step.serial) =
                (self.write_stack(&set, Part::Transparent)?, step.serial + 1);
            self.notes
                .push("the real files stay as they were applied, until you apply again".into());
        } else if step.layers == self.layers() {
            step.summary = Some(Summary::default());
        }
        self.move_to(pause, &step)?;
        Ok(Ended { step, changes: Listing::default() })
    }

    pub(super) fn discard(&mut self, pause: &mut Pause<'_>, paths: Selection) -> Result<Ended> {
        let changes = self.list_chosen(&paths)?;
        let chosen = paths.in_layer(self.root(), self.workspace.folder());
        let mut step = self.next_step(Action::Discard { paths });
        step.layers = self.write_stack(&self.changes()?, Part::Except(&chosen))?;
        (step.summary, step.serial) = (Some(Summary::of(&changes)), step.serial + 1);
        self.move_to(pause, &step)?;
        Ok(Ended { step, changes })
    }

    /// The fork gets the whole history, so that it too can go back to any step.
    pub(super) fn fork(&self, name: &str) -> Result<()> {
        let (workspace, mut steps) = (&self.workspace, self.workspace.steps()?);
        let step = self.next_step(Action::Fork { from: workspace.name.clone() });
        let with_fork = |id: &str| {
            steps.push(Step { id: format!("{id}-{}", step.number), ..step });
            steps
        };
        ensure!(
            workspace.store.add(name, workspace.header.clone(), with_fork)?,
            "there is already a workspace {name:?}; choose another name, or remove that one"
        );
        Ok(())
    }

    pub(super) fn review_step(&self, review: &Review, number: usize) -> Result<Shown> {
        self.require_step(number, 1)?;
        let steps = self.workspace.steps()?;
        let (step, new) = (&steps[number - 1], state_after(&steps, number));
        let set = match &step.action {
            Action::Run { sealed: true, .. } => self.between(&new[1..], &new),
            Action::Apply { .. } => {
                self.between(&reverses_after(&steps, number - 1), &reverses_after(&steps, number))
            }
            _ => self.between(&state_after(&steps, number - 1), &new),
        };
        self.show(set?, review)
    }

    fn require_step(&self, number: usize, first: usize) -> Result<()> {
        let (last, name) =
            (self.journal.last.as_ref().map_or(0, |it| it.number), &self.workspace.name);
        ensure!(
            (first..=last).contains(&number),
            "there is no step {number}, as the steps go from 1 to {last}; `plyfs log -W {name}` lists them"
        );
        Ok(())
    }
}

/// The oldest comes first, since it has the oldest version of a file.
fn reverses_after(steps: &[Step], number: usize) -> Vec<Layer> {
    steps[number..].iter().filter_map(Step::reverse).cloned().collect()
}

/// The layers that show, over today's real files, the view that a step left. Step 0 is the start.
fn state_after(steps: &[Step], number: usize) -> Vec<Layer> {
    let own = steps[..number].last().map_or(&[][..], |step| &step.layers);
    [own, &reverses_after(steps, number)].concat()
}
