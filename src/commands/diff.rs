//! `plyfs diff`: the changes as a list, as counts of lines, or as a patch.

use std::fmt::Write;
use std::io::{self, IsTerminal};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use plyfs_server::{Job, Outcome};
use plyfs_workspace::patch::{FileStat, Lines};
use plyfs_workspace::{Form, Review, Shown};
use serde_json::json;

use super::changes::Report;
use crate::args::{ChangesArgs, Holder};
use crate::output::{self, Format, inert, lossy};
use crate::pager;

const ADDED: Style = AnsiColor::Green.on_default();
const REMOVED: Style = AnsiColor::Red.on_default();
const HUNK: Style = AnsiColor::Cyan.on_default();
const HEADER: Style = Style::new().bold();
/// The most signs that stand for one file's lines.
const LONGEST_BAR: usize = 30;

#[derive(Args)]
#[command(after_help = "Examples:
  plyfs diff --stat -W fix
  plyfs diff --patch --step 3 -W fix -- src
  plyfs diff merged
  plyfs diff --patch --lower app --upper changes | git -C copy apply

A added   M modified   D deleted   R renamed   m only owner, mode, time or attributes")]
pub(crate) struct DiffArgs {
    /// Show the changes to files and symlinks, for git apply or patch -p1
    #[arg(short, long, conflicts_with_all = ["json", "nul"])]
    patch: bool,
    /// Count the lines that were added to and removed from each file
    #[arg(long, conflicts_with_all = ["patch", "nul"])]
    stat: bool,
    /// Show only what this step of the workspace changed
    #[arg(long, value_name = "N")]
    step: Option<usize>,
    /// End each name with a NUL, and escape nothing
    #[arg(short = 'z', long = "null", conflicts_with = "json")]
    nul: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    changes: ChangesArgs,
}

pub(crate) fn diff(args: &DiffArgs) -> Result<()> {
    let form = match args {
        DiffArgs { patch: true, .. } => Form::Patch,
        DiffArgs { stat: true, .. } => Form::Stat,
        _ => Form::List,
    };
    let (holder, paths) = args.changes.find()?;
    let shown =
        review(&holder, Review { form, paths }, args.step).context("cannot list the changes")?;
    match form {
        Form::List if args.nul => output::print_bytes(&shown.changes.nul_terminated()),
        Form::List => Report::of(&shown.changes).print(args.format),
        Form::Stat if args.format.json => {
            let files = shown.patch.files.iter().map(|FileStat { path, from, lines }| {
                let (added, removed) = lines.map(|lines| (lines.added, lines.removed)).unzip();
                let from = from.as_deref().map(lossy);
                json!({"path": lossy(&**path), "from": from, "added": added, "removed": removed})
            });
            Report { files: Some(files.collect()), ..Report::of(&shown.changes) }.print(args.format)
        }
        Form::Stat => {
            pager::show(&stat(&shown.patch.files)).map(|()| note_outside(&shown, "count"))
        }
        Form::Patch => print_patch(&shown),
    }
}

pub(crate) fn review(holder: &Holder, review: Review, step: Option<usize>) -> Result<Shown> {
    match holder {
        Holder::Workspace(client) => client.review(review, step),
        Holder::Overlay(target) => {
            ensure!(step.is_none(), "only a workspace has steps; name one with -W");
            let Outcome::Shown(shown) = target.run(&Job::Review(review))? else {
                bail!("the server answered another question")
            };
            Ok(shown)
        }
    }
}

pub(crate) fn print_patch(shown: &Shown) -> Result<()> {
    match io::stdout().is_terminal() {
        true => pager::show(&coloured(&shown.patch.text))?,
        false => output::print_bytes(&shown.patch.text)?,
    }
    note_outside(shown, "patch");
    Ok(())
}

fn note_outside(shown: &Shown, what: &str) {
    if let count @ 1.. = shown.changes.outside() {
        let count = output::count(count, "change");
        output::note(format_args!(
            "the {what} leaves out {count} outside the folder; see `plyfs diff`"
        ));
    }
}

/// A file's lines may hold what a terminal would act on, so that is escaped.
fn coloured(patch: &[u8]) -> String {
    let (mut text, mut is_in_hunk) = (String::new(), false);
    for line in String::from_utf8_lossy(patch).split_terminator('\n') {
        is_in_hunk = line.starts_with("@@") || is_in_hunk && !line.starts_with("diff ");
        let style = match line.chars().next() {
            _ if !is_in_hunk => HEADER,
            Some('@') => HUNK,
            Some('+') => ADDED,
            Some('-') => REMOVED,
            _ => Style::new(),
        };
        let mut inert = String::new();
        for character in line.chars() {
            match character.is_control() && character != '\t' {
                true => inert.extend(character.escape_debug()),
                false => inert.push(character),
            }
        }
        let _ = writeln!(text, "{style}{inert}{style:#}");
    }
    text
}

fn stat(files: &[FileStat]) -> String {
    let name = |file: &FileStat| {
        let from = file.from.as_deref().map(|from| inert(from) + " -> ").unwrap_or_default();
        from + &inert(&*file.path)
    };
    let all = || files.iter().filter_map(|file| file.lines);
    let most = all().map(|lines| lines.added + lines.removed).max().unwrap_or(0);
    let widest = files.iter().map(|file| name(file).chars().count()).max().unwrap_or(0).min(60);
    let (digits, mut text) = (most.to_string().len(), String::new());
    let bar = |sign: &str, count: usize| {
        sign.repeat((count * LONGEST_BAR).div_ceil(most.max(LONGEST_BAR)))
    };
    for file in files {
        let change = file.lines.map_or("binary".into(), |Lines { added, removed }| {
            let (plus, minus) = (bar("+", added), bar("-", removed));
            format!("{:digits$} {ADDED}{plus}{ADDED:#}{REMOVED}{minus}{REMOVED:#}", added + removed)
        });
        let _ = writeln!(text, " {:widest$} | {change}", name(file));
    }
    if !files.is_empty() {
        let added = output::count(all().map(|lines| lines.added).sum(), "insertion");
        let removed = output::count(all().map(|lines| lines.removed).sum(), "deletion");
        let _ = writeln!(
            text,
            " {} changed, {added}(+), {removed}(-)",
            output::count(files.len(), "file")
        );
    }
    text
}
