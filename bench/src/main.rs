//! Benchmarks plyfs beside kernel overlayfs and fuse-overlayfs. Start it through `bench/run`, which
//! enters the namespaces that it needs. `docs/reference/performance.md` gives the method.

mod args;
mod busy;
mod calls;
mod catalogue;
mod comparison;
mod contender;
mod corpus;
mod driver;
mod environment;
mod fingerprint;
mod fio;
mod history;
mod history_path;
mod jobs;
mod lifecycle;
mod mix;
mod mounted;
mod plain;
mod programs;
mod project;
mod report;
mod scratch;
mod server;
mod stage;
mod stats;
mod stopwatch;
mod sys;
mod table;
mod trees;
mod trial;
mod workload;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::args::{Args, Kind};
use crate::busy::Spinners;
use crate::contender::Contender;
use crate::environment::Environment;
use crate::fingerprint::Fingerprint;
use crate::history::History;
use crate::report::{Report, Results, Settings};
use crate::scratch::Scratch;
use crate::stage::Stage;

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
    if args.stopwatch {
        return stopwatch::serve();
    }
    let workloads = workload::select(&args.only)?;
    let contenders = contender::from_args(args)?;
    let with_peers = contenders.iter().any(|contender| contender.kind == Kind::FuseOverlayfs);
    let rounds = args.rounds.unwrap_or(if with_peers { 2 } else { 5 });
    environment::require_user_namespace()?;
    let history = match &args.history {
        _ if args.no_history => None,
        Some(path) => Some(History::open(path)?),
        None => Some(History::open(&history::default_path()?)?),
    };

    let scratch = Scratch::claim(&args.dir)?;
    let mut stage = Stage::prepare(&scratch, args, &workloads, &contenders)?;
    let environment = Environment::observe(scratch.home())?;

    let mut results: Vec<Results> =
        workloads.iter().map(|workload| Results::new(workload, contenders.len())).collect();
    let spinners = if args.busy { Spinners::start()? } else { Spinners::default() };
    for round in 0..rounds {
        let check = round == 0 && contenders.len() > 1;
        let mut turn = round;
        for group in results.chunk_by_mut(|a, b| a.workload.group == b.workload.group) {
            let start = Instant::now();
            for results in group.iter_mut() {
                measure(&mut stage, results, &contenders, turn, check)?;
                turn += 1;
            }
            let (name, seconds) = (group[0].workload.group.name(), start.elapsed().as_secs_f64());
            eprintln!("round {} of {rounds}: {name} took {seconds:.1} s", round + 1);
        }
    }

    let settings = Settings {
        rounds,
        layers: args.layers,
        files: args.files,
        image: args.image,
        busy_cores: spinners.count(),
        upper_filesystem: environment.filesystem.clone(),
        plyfs_options: args.plyfs_options.join(","),
    };
    drop(spinners);
    let report = Report::new(environment, settings, contenders, &results);
    let line = serde_json::to_string(&report)?;
    if args.json {
        println!("{line}");
    } else {
        print!("{}", table::render(&report));
    }
    history.map_or(Ok(()), |history| history.append(&line))?;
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

/// Adds one round's samples of a workload. `turn` decides which contender goes first. With `check`,
/// what each contender shows after its first sample is compared.
fn measure(
    stage: &mut Stage,
    results: &mut Results,
    all: &[Contender],
    turn: usize,
    check: bool,
) -> Result<()> {
    let workload = results.workload;
    let mut reference = None;
    for repeat in 0..workload.group.samples_per_round() {
        for place in 0..all.len() {
            let index = (turn + repeat + place) % all.len();
            if !workload.group.suits(all[index].kind) {
                continue;
            }
            let context = || format!("{workload} on {}", all[index].label);
            let mut seen = (check && repeat == 0).then(Fingerprint::default);
            stage
                .measure(workload, &all[index], seen.as_mut())
                .and_then(|sample| results.add(index, sample))
                .with_context(context)?;
            match (seen, &reference) {
                (None, _) => {}
                (Some(seen), None) => reference = Some((seen, &all[index].label)),
                (Some(seen), Some((expected, label))) => seen
                    .require_equal(expected)
                    .with_context(|| format!("{} differs from {label}", context()))?,
            }
        }
    }
    Ok(())
}
