//! Draws the benchmark's history and finds regressions in it. `docs/internals/benchmarks.md` gives the method.

mod axis;
mod chart;
mod check;
mod history;
#[path = "../../src/history_path.rs"]
mod history_path;
mod page;
mod picture;
mod regression;
mod series;
mod stats;
mod style;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};

/// Draws the runs that bench/run recorded, and finds regressions in them.
#[derive(Parser)]
#[command(bin_name = "bench/history", after_help = "Example: bench/history page -o plyfs.html")]
struct Args {
    /// The runs, one on each line [default: $PLYFS_BENCH_HISTORY, or else
    /// plyfs/bench/history.jsonl in $XDG_DATA_HOME or ~/.local/share]
    #[arg(long, global = true, value_name = "FILE")]
    history: Option<PathBuf>,

    /// Leave out the runs before the first one of this commit, as when a slowdown is accepted
    #[arg(long, global = true, value_name = "COMMIT")]
    since: Option<String>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make one HTML page that needs no network and no script
    #[command(after_help = "Example: bench/history page -o plyfs.html")]
    Page(Output),
    /// Exit with 1 if plyfs has become slower, and with 2 if the history cannot be read
    #[command(after_help = "Example: bench/run && bench/history check")]
    Check {
        /// Print the report as one line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Draw the groups of the newest standard run as an SVG picture
    #[command(after_help = "Example: bench/history picture -o speed.svg")]
    Picture(Output),
}

#[derive(clap::Args)]
struct Output {
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn main() -> ExitCode {
    run(Args::parse()).unwrap_or_else(|error| {
        eprintln!("bench/history: {error:#}");
        ExitCode::from(2)
    })
}

fn run(args: Args) -> Result<ExitCode> {
    let path = args.history.map_or_else(history::default_path, Ok)?;
    let all = history::read(&path)?;
    let runs = args.since.map_or(Ok(&all[..]), |commit| history::since(&all, &commit))?;
    let series = series::collect(runs);
    let outcome = regression::find(&series);
    match args.command {
        Command::Page(to) => write(to.output.as_deref(), &page::render(runs, &series, &outcome)?)?,
        Command::Picture(to) => {
            let run = picture::choose(runs).context(
                "no run has a whole group with the standard settings; make one with bench/run",
            )?;
            eprintln!("drawing the run of {}, commit {}", run.time(), run.environment.commit);
            write(to.output.as_deref(), &picture::draw(run)?)?;
        }
        Command::Check { json } => {
            write(None, &if json { check::json(&outcome) } else { check::text(&outcome) })?;
            return Ok(ExitCode::from(u8::from(!outcome.regressions.is_empty())));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn write(path: Option<&Path>, text: &str) -> Result<()> {
    match path {
        Some(path) => fs::write(path, text).with_context(|| format!("cannot write {path:?}")),
        None => io::stdout().write_all(text.as_bytes()).context("cannot write the output"),
    }
}
