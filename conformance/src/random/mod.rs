//! Random differential tests.

mod generate;
mod progress;
mod shrink;

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;

use self::progress::Progress;
use crate::harness::{Runner, Scratch, Target, in_parallel};
use crate::intended::Intended;
use crate::judge::{Judgement, judge};
use crate::script::Script;

#[derive(Args)]
pub(crate) struct Plan {
    /// Operations in all, shared among the targets.
    #[arg(long, default_value_t = 20_000)]
    operations: usize,
    /// Operations in one sequence.
    #[arg(long, default_value_t = 250, value_parser = clap::value_parser!(u16).range(1..))]
    length: u16,
    /// The first sequence's seed; the others count on from it.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Start no further sequence after this many have failed.
    #[arg(long, default_value_t = 3)]
    max_failures: usize,
    /// Go on after any number of failures, and shrink only --max-failures of each kind.
    #[arg(long)]
    keep_going: bool,
    /// Also add each failure to this file as it is found, for `show --file`.
    #[arg(long)]
    save: Option<PathBuf>,
}

impl Plan {
    fn sequences(&self) -> usize {
        self.operations.div_ceil(self.length.into())
    }
}

#[derive(Serialize)]
pub(crate) struct Failure {
    seed: u64,
    target: String,
    complaints: Vec<String>,
    script: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# FAILED seed {} on {}", self.seed, self.target)?;
        for complaint in self.complaints.iter().take(4) {
            writeln!(f, "#   {}", complaint.replace('\n', " "))?;
        }
        writeln!(f, "{}", self.script)
    }
}

#[derive(Default, Serialize)]
pub(crate) struct Summary {
    sequences: usize,
    operations: usize,
    /// How many of the operations the kernel refused: a run that is mostly errors tests little.
    refused: usize,
    pub(crate) failures: Vec<Failure>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().try_for_each(|one| one.fmt(f))?;
        writeln!(
            f,
            "# {} operations in {} sequences, {} refused by the kernel; {} sequences failed",
            self.operations,
            self.sequences,
            self.refused,
            self.failures.len()
        )
    }
}

pub(crate) fn run(
    plan: &Plan,
    intended: &Intended,
    scratch: &Scratch,
    jobs: usize,
    targets: &[Target],
) -> Result<Summary> {
    let progress = Progress::new(plan)?;
    let seeds = (0..plan.sequences()).map(|index| plan.seed.wrapping_add(index as u64));
    in_parallel(scratch, jobs, seeds.take_while(|_| progress.goes_on()), |runner, seed| {
        let target = &targets[(seed % targets.len() as u64) as usize];
        let script = generate::script(seed, target, plan.length.into());
        let (refused, failure) = try_script(runner, intended, target, script, &progress)
            .with_context(|| format!("seed {seed}"))?;
        let failure = failure.map(|(script, cell)| Failure {
            seed,
            target: target.name.clone(),
            complaints: cell.complaints().collect(),
            script: script.to_string(),
        });
        progress.finish(refused, failure)
    })?;
    Ok(progress.into_summary())
}

/// Returns how many operations the kernel refused, and the failure if there is one.
fn try_script(
    runner: &mut Runner,
    intended: &Intended,
    target: &Target,
    script: Script,
    progress: &Progress,
) -> Result<(usize, Option<(Script, Judgement)>)> {
    let mut attempt = |script: &_| {
        let mut cells = judge(runner, intended, script, std::slice::from_ref(target))?;
        cells.pop().context("no verdict")
    };
    let cell = attempt(&script)?;
    let kernel = cell.transcripts.iter().flat_map(|both| &both[0].records);
    let refused = kernel.filter(|r| r.facts.starts_with("result=E")).count();
    let failure = match cell.differences.first() {
        _ if !cell.failed() => None,
        Some(first) if progress.is_worth_shrinking(first) => {
            Some(shrink::shrink(script, cell, attempt)?)
        }
        _ => Some((script, cell)),
    };
    Ok((refused, failure))
}
