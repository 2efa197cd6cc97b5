//! The forms without a subcommand, in which container tools and mount(8) call a mount program.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use clap::error::ContextKind;
use clap::{CommandFactory, Parser};
use plyfs_overlay::{Config, ConfigError};

use super::mount;
use crate::backend::Backend;
use crate::cli::{Cli, Format, ProgramArgs};
use crate::{log, output};

/// The name under which mount(8) looks for this program.
const MOUNT_HELPER: &str = "mount.fuse.plyfs";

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
    let is_subcommand =
        |word: &OsString| word == "help" || Cli::command().find_subcommand(word).is_some();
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
    let foreground = args.foreground || debug;
    mount::start(&config, &[Backend::Fuse], target, foreground, Format { json: false })
}
