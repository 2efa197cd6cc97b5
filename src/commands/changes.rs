//! `plyfs apply`, `plyfs discard` and `plyfs refresh`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use plyfs_server::{Job, Outcome, Target};
use plyfs_workspace::named::{Applied, Conflicts};
use plyfs_workspace::{Json, Listing, Review, Text};
use serde::Serialize;
use serde_json::{Value, json};

use super::diff::review;
use crate::args::{ChangesArgs, Holder};
use crate::output::{self, Format, inert, lossy};

/// The exit status when a workspace's changes clash with those of the real files.
const CONFLICT: u8 = 3;

#[derive(Args)]
#[command(after_help = "Examples:
  plyfs apply -W fix
  plyfs apply -W fix -- src README.md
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
    changes: ChangesArgs,
}

#[derive(Args)]
#[command(mut_arg("paths", |arg| arg.required(true).help("The files and folders whose changes go")))]
#[command(override_usage = "plyfs discard [OPTIONS] (-W NAME | LAYERS | MOUNTPOINT) -- PATH...")]
#[command(after_help = "Examples:
  plyfs discard -W fix -- node_modules
  plyfs discard merged -- build")]
pub(crate) struct DiscardArgs {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    changes: ChangesArgs,
}

#[derive(Args)]
#[command(after_help = "Example:\n  ln cache/3f9a inputs/main.c && plyfs refresh merged")]
pub(crate) struct RefreshArgs {
    #[command(flatten)]
    format: Format,
    /// A live FUSE mount
    mountpoint: PathBuf,
}

/// A list of changes, with what JSON says besides.
#[derive(Serialize)]
pub(crate) struct Report<'a> {
    #[serde(skip)]
    pub listing: &'a Listing,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub applied: Option<bool>,
    pub changes: Json<'a>,
    pub outside: Json<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub merged: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<Vec<Value>>,
}

impl<'a> Report<'a> {
    pub(crate) fn of(listing: &'a Listing) -> Self {
        let (changes, outside) = (listing.json(), listing.outside_json());
        Self { listing, applied: None, changes, outside, merged: None, files: None }
    }

    pub(crate) fn print(&self, format: Format) -> Result<()> {
        match io::stdout().is_terminal() {
            true => output::print(format, self, self.listing.for_terminal()),
            false => output::print(format, self, self.listing),
        }
    }
}

pub(crate) fn apply(args: &ApplyArgs) -> Result<ExitCode> {
    let &ApplyArgs { dry_run, force, format, .. } = args;
    let (holder, paths) = args.changes.find()?;
    // As from `-- $paths`, where that is empty.
    let ends_with_dashes = std::env::args_os().next_back().is_some_and(|word| word == "--");
    ensure!(
        !(paths.is_all() && ends_with_dashes),
        "no path follows `--`; leave it out to apply all changes"
    );
    let outcome = match &holder {
        Holder::Workspace(client) => {
            client.apply(paths, force, dry_run).map(|it| (it.changes, Some(it.merged)))
        }
        Holder::Overlay(target) => match (paths.is_all(), dry_run) {
            (true, _) => listing(target, &Job::Apply { dry_run, force }),
            (false, false) => listing(target, &Job::ApplyOnly { paths, force }),
            (false, true) => review(&holder, Review::list(&paths), None).map(|shown| shown.changes),
        }
        .map(|changes| (changes, None)),
    };
    let names = |paths: &[Text]| Vec::from_iter(paths.iter().map(|path| lossy(&**path)));
    if let Err(error) = &outcome
        && let Some(conflicts) = error.downcast_ref::<Conflicts>()
    {
        output::note(conflicts);
        output::print(format, &json!({"applied": false, "conflicts": names(&conflicts.0)}), "")?;
        return Ok(CONFLICT.into());
    }
    let (changes, merged) = outcome.context("cannot apply")?;
    let report = Report { merged: merged.as_deref().map(names), ..Report::of(&changes) };
    Report { applied: Some(!dry_run), ..report }.print(format)?;
    if !format.json {
        note_merges(&Applied { changes, merged: merged.unwrap_or_default() });
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn note_merges(applied: &Applied) {
    for path in &applied.merged {
        output::note(format_args!("merged with the edits to the real {}", inert(&**path)));
    }
}

pub(crate) fn discard(args: &DiscardArgs) -> Result<()> {
    let dropped = match args.changes.find()? {
        (Holder::Workspace(client), paths) => client.discard(paths).map(|ended| ended.changes),
        (Holder::Overlay(target), paths) => listing(&target, &Job::Discard(paths)),
    };
    Report::of(&dropped.context("cannot discard")?).print(args.format)
}

pub(crate) fn refresh(args: &RefreshArgs) -> Result<()> {
    let given = &args.mountpoint;
    let target = Target::mounted_on(given)?;
    target.run(&Job::Refresh).with_context(|| format!("cannot refresh {given:?}"))?;
    output::print(args.format, &json!({"mountpoint": output::lossy(given)}), "")
}

fn listing(target: &Target, job: &Job) -> Result<Listing> {
    let Outcome::Changes(changes) = target.run(job)? else {
        bail!("the server answered another question")
    };
    Ok(changes)
}
