//! The tally of a random run. It saves failures as it goes, so that a run that is cut short keeps them.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};

use super::{Failure, Plan, Summary, shrink};
use crate::transcript::Difference;

pub(super) struct Progress<'a> {
    plan: &'a Plan,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    summary: Summary,
    kinds: HashMap<String, usize>,
    saved: Option<File>,
}

impl<'a> Progress<'a> {
    pub(super) fn new(plan: &'a Plan) -> Result<Self> {
        let saved = plan.save.as_ref().map(|path| {
            let file = File::options().create(true).append(true).open(path);
            file.with_context(|| format!("cannot write {}", path.display()))
        });
        let tally = Tally { saved: saved.transpose()?, ..Tally::default() };
        Ok(Self { plan, tally: Mutex::new(tally) })
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn goes_on(&self) -> bool {
        self.plan.keep_going || self.tally().summary.failures.len() < self.plan.max_failures
    }

    /// Shrinking costs as much as hundreds of sequences, so a common fault must not take it all.
    pub(super) fn is_worth_shrinking(&self, difference: &Difference) -> bool {
        let mut tally = self.tally();
        let seen = tally.kinds.entry(shrink::kind(difference)).or_default();
        *seen += 1;
        *seen <= self.plan.max_failures
    }

    pub(super) fn finish(&self, refused: usize, failure: Option<Failure>) -> Result<()> {
        let tally = &mut *self.tally();
        if let (Some(file), Some(failure)) = (&mut tally.saved, &failure) {
            file.write_all(failure.to_string().as_bytes()).context("cannot save a failure")?;
        }
        let (summary, length) = (&mut tally.summary, usize::from(self.plan.length));
        summary.sequences += 1;
        summary.operations += length;
        summary.refused += refused;
        summary.failures.extend(failure);
        Ok(())
    }

    pub(super) fn into_summary(self) -> Summary {
        let mut summary = std::mem::take(&mut self.tally().summary);
        summary.failures.sort_by_key(|failure| failure.seed);
        summary
    }
}
