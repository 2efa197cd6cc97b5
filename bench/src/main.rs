//! Benchmarks plyfs beside kernel overlayfs and fuse-overlayfs. Start it through `bench/run`, which
//! enters the namespaces that it needs. `docs/performance.md` gives the method.

mod args;
mod contender;
mod corpus;
mod driver;
mod environment;
mod fingerprint;
mod report;
mod scratch;
mod server;
mod stats;
mod sys;
mod table;
mod trial;
mod workload;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::args::Args;
use crate::contender::Contender;
use crate::environment::Environment;
use crate::report::{Report, Results, Settings};
use crate::scratch::Scratch;
use crate::trial::Stage;
use crate::workload::Workload;

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("plyfs-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &Args) -> Result<()> {
    let workloads = workload::select(&args.only)?;
    let contenders = contender::from_args(args)?;
    environment::require_user_namespace()?;

    let scratch = Scratch::claim(&args.dir)?;
    let stage = Stage::prepare(&scratch, args.files, args.layers)?;
    let environment = Environment::observe(scratch.home())?;

    let mut results: Vec<Results> =
        workloads.iter().map(|workload| Results::new(workload, contenders.len())).collect();
    eprintln!("checking results");
    for workload in &workloads {
        check_agreement(&stage, workload, &contenders)?;
    }
    for round in 0..args.rounds {
        eprintln!("round {} of {}", round + 1, args.rounds);
        for (index, results) in results.iter_mut().enumerate() {
            measure(&stage, results, &contenders, round + index)?;
        }
    }

    let settings = Settings { rounds: args.rounds, layers: args.layers, files: args.files };
    let report = Report::new(environment, settings, contenders, &results);
    if args.json {
        println!("{}", serde_json::to_string(&report)?);
    } else {
        print!("{}", table::render(&report));
    }
    if args.require_silent_warm {
        ensure!(
            report
                .warm_is_silent
                .context("--require-silent-warm needs a plyfs contender and a warm workload")?,
            "a warm pass sent requests to plyfs"
        );
    }
    Ok(())
}

/// Runs `workload` once on each contender, untimed, and compares what each then shows.
fn check_agreement(stage: &Stage, workload: &Workload, contenders: &[Contender]) -> Result<()> {
    let mut reference = None;
    for contender in contenders {
        let context = || format!("{workload} on {}", contender.label);
        let seen = stage.check(workload, contender).with_context(context)?;
        match &reference {
            None => reference = Some((seen, &contender.label)),
            Some((expected, label)) => seen
                .require_equal(expected)
                .with_context(|| format!("{} differs from {label}", context()))?,
        }
    }
    Ok(())
}

/// Adds one round's samples of a workload. `turn` decides which contender goes first.
fn measure(stage: &Stage, results: &mut Results, all: &[Contender], turn: usize) -> Result<()> {
    let workload = results.workload;
    for repeat in 0..workload.group.samples_per_round() {
        for place in 0..all.len() {
            let index = (turn + repeat + place) % all.len();
            stage
                .measure(workload, &all[index])
                .and_then(|sample| results.add(index, sample))
                .with_context(|| format!("{workload} on {}", all[index].label))?;
        }
    }
    Ok(())
}
