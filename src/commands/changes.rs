//! `plyfs diff`, `plyfs apply` and `plyfs refresh`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use plyfs_server::{Job, Outcome, Target};
use plyfs_workspace::Listing;
use serde::Serialize;
use serde_json::json;

use crate::args::TargetArgs;
use crate::output::{self, Format};

#[derive(Args)]
#[command(after_help = "Examples:
  plyfs diff merged
  plyfs diff --patch --lower app --upper changes | git -C copy apply

A added   M modified   D deleted   R renamed   m only owner, mode, time or attributes")]
pub(crate) struct DiffArgs {
    /// Show the changes to files and symlinks, for git apply or patch -p1
    #[arg(short, long, conflicts_with_all = ["json", "nul"])]
    patch: bool,
    /// End each name with a NUL, and escape nothing
    #[arg(short = 'z', long = "null", conflicts_with = "json")]
    nul: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Args)]
#[command(after_help = "Examples:
  plyfs apply merged
  plyfs apply --dry-run --lower app --upper changes")]
pub(crate) struct ApplyArgs {
    /// List the changes, and write nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Also overwrite what has changed in the folder since the view took it
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Args)]
#[command(after_help = "Example:\n  ln cache/3f9a inputs/main.c && plyfs refresh merged")]
pub(crate) struct RefreshArgs {
    #[command(flatten)]
    format: Format,
    /// A live FUSE mount
    mountpoint: PathBuf,
}

pub(crate) fn diff(args: &DiffArgs) -> Result<()> {
    let job = if args.patch { Job::Patch } else { Job::Diff };
    let changes = match args.target.find()?.run(&job).context("cannot list the changes")? {
        Outcome::Patch(patch) if io::stdout().is_terminal() => {
            return output::print_bytes(without_controls(&patch).as_bytes());
        }
        Outcome::Patch(patch) => return output::print_bytes(&patch),
        other => listing(other)?,
    };
    match args.nul {
        true => output::print_bytes(&changes.nul_terminated()),
        false => print(args.format, &changes, None),
    }
}

pub(crate) fn apply(args: &ApplyArgs) -> Result<()> {
    let job = Job::Apply { dry_run: args.dry_run, force: args.force };
    let changes = listing(args.target.find()?.run(&job).context("cannot apply")?)?;
    print(args.format, &changes, Some(!args.dry_run))
}

pub(super) fn print(format: Format, changes: &Listing, applied: Option<bool>) -> Result<()> {
    #[derive(Serialize)]
    struct Report<T> {
        #[serde(skip_serializing_if = "Option::is_none")]
        applied: Option<bool>,
        changes: T,
        outside: T,
    }
    let report = Report { applied, changes: changes.json(), outside: changes.outside_json() };
    match io::stdout().is_terminal() {
        true => output::print(format, &report, changes.for_terminal()),
        false => output::print(format, &report, changes),
    }
}

pub(crate) fn refresh(args: &RefreshArgs) -> Result<()> {
    let given = &args.mountpoint;
    let target = Target::mounted_on(given)?;
    target.run(&Job::Refresh).with_context(|| format!("cannot refresh {given:?}"))?;
    output::print(args.format, &json!({"mountpoint": output::lossy(given)}), "")
}

fn listing(outcome: Outcome) -> Result<Listing> {
    let Outcome::Changes(changes) = outcome else { bail!("the server answered another question") };
    Ok(changes)
}

/// A file's lines may hold what a terminal would act on.
fn without_controls(patch: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(patch).chars() {
        match character.is_control() && !matches!(character, '\n' | '\t') {
            true => text.extend(character.escape_debug()),
            false => text.push(character),
        }
    }
    text
}
