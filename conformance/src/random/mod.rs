//! Random differential tests.

mod generate;
mod shrink;

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;

use crate::harness::{Runner, Scratch, Target, in_parallel};
use crate::intended::Intended;
use crate::judge::judge;

#[derive(Args)]
pub(crate) struct Plan {
    /// Operations in all, shared among the targets.
    #[arg(long, default_value_t = 50_000)]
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
    /// Also write the shrunk failures to this file, for `show --file`.
    #[arg(long)]
    save: Option<PathBuf>,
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
    let length = usize::from(plan.length);
    let count = plan.operations.div_ceil(length);
    let failed = AtomicUsize::new(0);
    let sequences = (0..count).take_while(|_| failed.load(Relaxed) < plan.max_failures);
    let outcomes = in_parallel(scratch, jobs, sequences, |runner, index| {
        if index > 0 && index % 1000 == 0 {
            eprintln!("{index} of {count} sequences");
        }
        let seed = plan.seed.wrapping_add(index as u64);
        let target = &targets[(seed % targets.len() as u64) as usize];
        let outcome = try_seed(runner, intended, target, seed, length)?;
        failed.fetch_add(usize::from(outcome.1.is_some()), Relaxed);
        Ok(outcome)
    })?;
    let mut summary = Summary::default();
    for (refused, failure) in outcomes {
        summary.sequences += 1;
        summary.operations += length;
        summary.refused += refused;
        summary.failures.extend(failure);
    }
    if let Some(path) = &plan.save {
        let saved = std::fs::write(path, summary.to_string());
        saved.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(summary)
}

/// Returns how many operations the kernel refused, and the shrunk failure if there is one.
fn try_seed(
    runner: &mut Runner,
    intended: &Intended,
    target: &Target,
    seed: u64,
    length: usize,
) -> Result<(usize, Option<Failure>)> {
    let mut attempt = |script: &_| {
        let mut cells = judge(runner, intended, script, std::slice::from_ref(target))?;
        cells.pop().context("no verdict")
    };
    let script = generate::script(seed, target, length);
    let cell = attempt(&script)?;
    let kernel = cell.transcripts.iter().flat_map(|both| &both[0].records);
    let refused = kernel.filter(|r| r.facts.starts_with("result=E")).count();
    if !cell.failed() {
        return Ok((refused, None));
    }
    let (script, cell) = shrink::shrink(script, cell, attempt)?;
    let failure = Failure {
        seed,
        target: target.name.clone(),
        complaints: cell.complaints().collect(),
        script: script.to_string(),
    };
    Ok((refused, Some(failure)))
}
