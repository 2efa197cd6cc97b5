//! The command line.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use serde::Serialize;

/// The corpus that the targets are stated for.
pub(crate) const STANDARD_FILES: usize = 10_000;
pub(crate) const STANDARD_LAYERS: usize = 10;

const EXAMPLES: &str = "Examples:
  bench/run                                          # the quick run
  bench/run --only cold --contenders kernel,plyfs    # for tuning
  bench/run --only all --rounds 5                    # every workload; bench/all varies the settings";

/// An overlay implementation, or none.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    Kernel,
    Plyfs,
    FuseOverlayfs,
    /// The merged tree as a plain folder on the backing filesystem
    Bare,
}

/// Runs the same work on rootless kernel overlayfs, plyfs, fuse-overlayfs and the bare filesystem,
/// and compares them.
#[derive(Parser)]
#[command(bin_name = "bench/run", args_override_self = true, after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Timed rounds; each runs every workload on every contender [default: 5, or 2 with
    /// fuse-overlayfs, which takes most of the time]
    #[arg(long, value_parser = between(1, 1000))]
    pub(crate) rounds: Option<usize>,

    /// Lower layers to spread the files over
    #[arg(long, default_value_t = STANDARD_LAYERS, value_parser = between(1, 500))]
    pub(crate) layers: usize,

    /// Files in the corpus; every workload grows or shrinks in proportion
    #[arg(long, default_value_t = STANDARD_FILES, value_parser = between(100, 1_000_000))]
    pub(crate) files: usize,

    /// Give plyfs the lower layers as an image; the others keep them as folders
    #[arg(long)]
    pub(crate) image: bool,

    /// Keep a process spinning on every core
    #[arg(long)]
    pub(crate) busy: bool,

    /// Run only these: a group (warm), a workload (warm/list), a name in any group (list), or all
    /// [default: every group but fio, disk and lifecycle]
    #[arg(long, value_name = "WORKLOAD|GROUP", value_delimiter = ',')]
    pub(crate) only: Vec<String>,

    /// Kinds to run [default: all, with fuse-overlayfs only if there is one]
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    pub(crate) contenders: Vec<Kind>,

    /// A plyfs binary, with mount options of its own; repeat it to compare several
    #[arg(long, value_name = "[LABEL=]PATH[,OPTION...]")]
    pub(crate) plyfs: Vec<String>,

    /// Extra mount options for every plyfs
    #[arg(long, value_name = "OPTION[,OPTION...]")]
    pub(crate) plyfs_options: Vec<String>,

    /// A fuse-overlayfs binary; may be repeated [default: each version on PATH or among the fixtures]
    #[arg(long, value_name = "PATH")]
    pub(crate) fuse_overlayfs: Vec<PathBuf>,

    /// Where the corpus is cached and the uppers are made; its filesystem backs every layer
    #[arg(long, default_value = "target/bench")]
    pub(crate) dir: PathBuf,

    /// Fail if a warm pass sends plyfs a request
    #[arg(long)]
    pub(crate) require_silent_warm: bool,

    /// Print the report as one line of JSON, with every sample
    #[arg(long)]
    pub(crate) json: bool,

    /// Append that line to this file [default: $PLYFS_BENCH_HISTORY, or plyfs/bench/history.jsonl
    /// in the user's data folder]
    #[arg(long, value_name = "FILE", overrides_with = "no_history")]
    pub(crate) history: Option<PathBuf>,

    /// Keep this run out of the history
    #[arg(long)]
    pub(crate) no_history: bool,

    /// Be the plain user who runs the jobs
    #[arg(long, hide = true)]
    pub(crate) stopwatch: bool,
}

fn between(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}
