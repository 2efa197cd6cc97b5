//! The tally of a random run. It reports as it goes, so that a run that is cut short loses nothing.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Failure, Plan, Summary, shrink};
use crate::transcript::Difference;

const REPORT_EVERY: Duration = Duration::from_secs(10);

pub(super) struct Progress<'a> {
    plan: &'a Plan,
    start: Instant,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    summary: Summary,
    /// Every seed before this one is done.
    next_seed: u64,
    done_early: BTreeSet<u64>,
    kinds: HashMap<String, usize>,
    reported: Duration,
    saved: Option<File>,
}

impl<'a> Progress<'a> {
    pub(super) fn new(plan: &'a Plan) -> Result<Self> {
        let saved = plan.save.as_ref().map(|path| {
            let file = File::options().create(true).append(true).open(path);
            file.with_context(|| format!("cannot write {}", path.display()))
        });
        let tally = Tally { next_seed: plan.seed, saved: saved.transpose()?, ..Tally::default() };
        Ok(Self { plan, start: Instant::now(), tally: Mutex::new(tally) })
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

    pub(super) fn finish(&self, seed: u64, refused: usize, failure: Option<Failure>) -> Result<()> {
        let tally = &mut *self.tally();
        if let (Some(file), Some(failure)) = (&mut tally.saved, &failure) {
            file.write_all(failure.to_string().as_bytes()).context("cannot save a failure")?;
        }
        let (summary, length) = (&mut tally.summary, usize::from(self.plan.length));
        summary.sequences += 1;
        summary.operations += length;
        summary.refused += refused;
        summary.failures.extend(failure);
        tally.done_early.insert(seed);
        while tally.done_early.remove(&tally.next_seed) {
            tally.next_seed = tally.next_seed.wrapping_add(1);
        }
        let elapsed = self.start.elapsed();
        if elapsed >= tally.reported + REPORT_EVERY {
            tally.reported = elapsed;
            let behind = tally.next_seed.wrapping_sub(self.plan.seed) as usize;
            eprintln!(
                "{} operations, {:.0} a second, {} failures; resume with --seed {} --operations {}",
                summary.operations,
                summary.operations as f64 / elapsed.as_secs_f64(),
                summary.failures.len(),
                tally.next_seed,
                (self.plan.sequences() - behind) * length,
            );
        }
        Ok(())
    }

    pub(super) fn into_summary(self) -> Summary {
        let mut summary = std::mem::take(&mut self.tally().summary);
        summary.failures.sort_by_key(|failure| failure.seed);
        summary
    }
}
