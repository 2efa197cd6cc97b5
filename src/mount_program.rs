//! The forms without a subcommand, in which container tools and mount(8) call a mount program.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::error::ContextKind;
use clap::{CommandFactory, Parser, Subcommand};
use plyfs_overlay::{Config, ConfigError};
use plyfs_server::{Backend, Place};

use crate::args::OPTIONS_HELP;
use crate::cli::{Cli, Command};
use crate::log;
use crate::output::{self, Format};

/// The name under which mount(8) looks for this program.
const MOUNT_HELPER: &str = "mount.fuse.plyfs";

/// Mount layers, as the mount program of container tools or of mount(8)
#[derive(Parser)]
#[command(
    name = "plyfs",
    version,
    args_override_self = true,
    override_usage = "plyfs [-f] [-d] -o OPTIONS TARGET\n       plyfs SOURCE TARGET -o OPTIONS",
    after_help = "Example:\n  plyfs -o lowerdir=app:base,upperdir=changes,workdir=work merged"
)]
pub(crate) struct ProgramArgs {
    /// Stay in the foreground and log to stderr; SIGTERM unmounts
    #[arg(short, long)]
    pub foreground: bool,
    /// Stay in the foreground and log in detail
    #[arg(short, long)]
    pub debug: bool,
    /// Mount options; an unknown one is a warning
    #[arg(short = 'o', required = true, long_help = OPTIONS_HELP)]
    pub options: Vec<OsString>,
    /// mount(8) passes these on.
    #[arg(short = 's', short_aliases = ['n', 'v'], hide = true)]
    _without_effect: bool,
    /// The folder where the merged view appears, after the source if there is one
    #[arg(value_name = "TARGET")]
    pub first: PathBuf,
    #[arg(hide = true)]
    pub second: Option<PathBuf>,
}

/// The arguments, if they have one of these forms.
pub(crate) fn recognise() -> Option<ProgramArgs> {
    let words: Vec<OsString> = env::args_os().collect();
    let is_flag = |word: &OsString| word.as_encoded_bytes().starts_with(b"-");
    if Path::new(words.first()?).ends_with(MOUNT_HELPER) {
        // Here the source may be named as a subcommand is, and `-f` is mount(8)'s `--fake`.
        let args = ProgramArgs::parse_from(&words);
        return if args.foreground { std::process::exit(0) } else { Some(args) };
    }
    let first = words.get(1)?;
    // Only an alias needs the whole command line, which takes a while to build.
    let is_subcommand = |word: &OsString| {
        word.to_str().is_some_and(|word| word == "help" || Command::has_subcommand(word))
            || Cli::command().find_subcommand(word).is_some()
    };
    if is_subcommand(first) {
        return None;
    }
    let parsed = ProgramArgs::try_parse_from(&words);
    if is_flag(first) {
        let is_general = ["-h", "--help", "-V", "--version"].iter().any(|flag| first == flag);
        // Such as `plyfs -v` and `plyfs --json status`, for which this form's usage is no help.
        let is_astray = parsed.is_err() && (words.len() == 2 || words.iter().any(is_subcommand));
        return (!is_general && !is_astray).then(|| parsed.unwrap_or_else(|error| error.exit()));
    }
    let args = parsed.ok()?;
    // mount(8) puts the target right after the source, and `plyfs mout -o ... DIR` does not.
    let is_typo = args.second.is_some()
        && is_flag(&words[2])
        && Cli::try_parse().is_err_and(|e| e.get(ContextKind::SuggestedSubcommand).is_some());
    (!is_typo).then_some(args)
}

pub(crate) fn mount(args: &ProgramArgs) -> Result<()> {
    let target = args.second.as_ref().unwrap_or(&args.first);
    let source = args.second.is_some().then_some(&args.first);
    let for_containers = source.is_none();
    let mut config = Config::default();
    (config.oci_whiteouts, config.nested_layers) = (for_containers, for_containers);
    config.source = source.map(output::lossy);
    let mut debug = args.debug;
    for options in &args.options {
        for unknown in config.apply_known_options(options)? {
            match unknown {
                ConfigError::UnknownOption { name, .. } if name == "debug" => debug = true,
                other => output::note(format_args!("ignoring {other}")),
            }
        }
    }
    if for_containers {
        // These tools mount a volatile upper again, and themselves discard it after a crash.
        config.no_sync |= std::mem::take(&mut config.volatile);
    }
    log::start(debug);
    let place = if args.foreground || debug { Place::Foreground } else { Place::Background };
    plyfs_server::start(&config, &[Backend::Fuse], target, place, &Format { json: false })
}
