//! Compares any overlay with kernel overlayfs. `docs/internals/conformance.md` is the manual.

mod cases;
mod commands;
mod exec;
mod harness;
mod intended;
mod judge;
mod random;
mod report;
mod script;
mod sys;
mod text;
mod transcript;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser};

/// Compares overlays with kernel overlayfs.
#[derive(Parser)]
enum Command {
    /// Run named cases and print the matrix.
    Run {
        #[command(flatten)]
        cases: Selection,
        #[command(flatten)]
        setup: Setup,
        /// Give each case a row, not each group.
        #[arg(long)]
        every_case: bool,
        /// Also write JUnit XML to this file.
        #[arg(long)]
        junit: Option<PathBuf>,
        /// The manual that must have a heading for each intended difference.
        #[arg(long, default_value = "docs/reference/semantics.md")]
        semantics: PathBuf,
    },
    /// Run cases and print their scripts, both transcripts and every difference.
    Show {
        #[command(flatten)]
        cases: Selection,
        #[command(flatten)]
        setup: Setup,
    },
    /// Run random sequences, and shrink those that differ.
    Random {
        #[command(flatten)]
        plan: random::Plan,
        #[command(flatten)]
        setup: Setup,
    },
    /// Print the names of cases.
    List {
        #[command(flatten)]
        cases: Selection,
        /// Print a JSON array of whole cases.
        #[arg(long)]
        json: bool,
    },
    /// Run steps from standard input in a folder that is already mounted, and print the transcript.
    Exec {
        folder: PathBuf,
        /// Print JSON.
        #[arg(long)]
        json: bool,
    },
    #[command(hide = true)]
    Agent { port: PathBuf },
    /// In a guest, passes NFS from the loopback's port to a serial port or a Unix socket.
    #[command(hide = true)]
    Bridge { server: PathBuf, port: Option<u16> },
    #[command(hide = true)]
    Worker { role: harness::sandbox::Role, progress: PathBuf },
}

#[derive(Args)]
struct Selection {
    /// Names of cases or groups, with * and ? as wildcards [default: all].
    filters: Vec<String>,
    /// Leave out the cases that match; may be repeated.
    #[arg(long, value_name = "CASE")]
    skip: Vec<String>,
    /// Take the cases from this script, not the built-in ones.
    #[arg(long)]
    file: Option<PathBuf>,
    /// Take only one in this many of the cases that come from tables.
    #[arg(long, default_value = "1", conflicts_with = "file")]
    spread: std::num::NonZeroUsize,
}

#[derive(Args)]
struct Setup {
    /// kernel, plyfs, portable, nfs, virtiofs or NAME=PROGRAM. End the name with -rootless to mount in a user namespace.
    #[arg(short, long = "target", default_values = ["plyfs", "plyfs-rootless"])]
    targets: Vec<String>,
    /// The plyfs binary [default: the one beside this program].
    #[arg(long)]
    plyfs: Option<PathBuf>,
    /// The program that boots a guest for virtiofs or NFS; conformance/guest gives one.
    #[arg(long)]
    guest: Option<PathBuf>,
    /// The list of plyfs's intended differences [default: the built-in intended.toml].
    #[arg(long)]
    intended: Option<PathBuf>,
    /// Scripts to run at once [default: two for each core].
    #[arg(short, long)]
    jobs: Option<usize>,
    /// Seconds after which a script counts as hung.
    #[arg(long, default_value_t = 60)]
    time_limit: u64,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    let passed = match Command::parse() {
        Command::Run { cases, setup, every_case, junit, semantics } => {
            commands::run(&cases, &setup, every_case, junit.as_deref(), &semantics)
        }
        Command::Show { cases, setup } => commands::show(&cases, &setup),
        Command::Random { plan, setup } => commands::random(&plan, &setup),
        Command::List { cases, json } => commands::list(&cases, json).map(|()| true),
        Command::Exec { folder, json } => commands::exec(&folder, json).map(|()| true),
        Command::Agent { port } => harness::agent::serve(&port).map(|()| true),
        Command::Bridge { server, port } => harness::nfs::bridge(&server, port).map(|()| true),
        Command::Worker { role, progress } => {
            harness::sandbox::play(role, &progress).map(|()| true)
        }
    };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("plyfs-conformance: {error:#}");
            ExitCode::from(2)
        }
    }
}
