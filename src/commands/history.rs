//! `plyfs log` and `plyfs undo`.

use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use clap::Args;
use plyfs_workspace::Selection;
use plyfs_workspace::named::{Action, Exit, Step};
use serde_json::{Value, json};

use crate::args::WorkspaceArg;
use crate::output::{self, Format, inert, lossy};
use crate::pager;

const NUMBER: Style = AnsiColor::Yellow.on_default();
const FAILURE: Style = AnsiColor::Red.on_default();
/// A longer command is cut short, except in JSON.
const LONGEST_COMMAND: usize = 200;

#[derive(Args)]
#[command(after_help = "Example:\n  plyfs log -W fix")]
pub(crate) struct LogArgs {
    #[command(flatten)]
    workspace: WorkspaceArg,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
#[command(after_help = "Examples:
  plyfs undo -W fix            # the last step that changed anything, even if it is an undo
  plyfs undo -W fix --to 3     # to the files as step 3 left them; 0 is the start")]
pub(crate) struct UndoArgs {
    #[command(flatten)]
    workspace: WorkspaceArg,
    /// Go to the state that this step left
    #[arg(long, value_name = "STEP")]
    to: Option<usize>,
    #[command(flatten)]
    format: Format,
}

pub(crate) fn log(args: &LogArgs) -> Result<()> {
    let steps = args.workspace.open()?.log().context("cannot list the steps")?;
    match args.format.json {
        true => output::print(
            args.format,
            &json!({"steps": Vec::from_iter(steps.iter().map(as_json))}),
            "",
        ),
        false => pager::show(&String::from_iter(steps.iter().map(as_text))),
    }
}

pub(crate) fn undo(args: &UndoArgs) -> Result<()> {
    let step = args.workspace.open()?.undo(args.to).context("cannot undo")?;
    let text = match step.action {
        Action::Undo { to: 0 } => "back at the start; another undo takes this one back\n".into(),
        Action::Undo { to } => format!(
            "back at step {to}; another undo takes this one back, and --to {} goes further\n",
            to - 1
        ),
        _ => String::new(),
    };
    output::print(args.format, &as_json(&step), text)
}

/// Such as "5m ago".
pub(crate) fn age(time: SystemTime) -> String {
    format!("{:#} ago", indicatif::HumanDuration(time.elapsed().unwrap_or_default()))
}

fn time_of(step: &Step) -> SystemTime {
    // The formatter takes no year after 9999.
    SystemTime::UNIX_EPOCH + Duration::from_secs(step.time.min(u32::MAX.into()))
}

fn as_json(step: &Step) -> Value {
    let names = |paths: &Selection| Vec::from_iter(paths.paths().map(lossy));
    let mut entry = match &step.action {
        Action::Run { command, exit, .. } => {
            let (state, code, signal) = match *exit {
                Exit::Code(code) => ("exited", Some(code), None),
                Exit::Signal(signal) => ("signalled", None, Some(signal)),
                Exit::Running => ("running", None, None),
                Exit::Unknown => ("killed", None, None),
                Exit::Interrupted => ("interrupted", None, None),
            };
            let command = Vec::from_iter(command.iter().map(|word| lossy(&**word)));
            json!({"action": "run", "command": command, "state": state, "exit_status": code, "signal": signal})
        }
        Action::Undo { to } => json!({"action": "undo", "to": to}),
        Action::Discard { paths } => json!({"action": "discard", "paths": names(paths)}),
        Action::Apply { paths, .. } => json!({"action": "apply", "paths": names(paths)}),
        Action::Fork { from } => json!({"action": "fork", "from": from}),
    };
    entry["step"] = step.number.into();
    entry["time"] = humantime::format_rfc3339_seconds(time_of(step)).to_string().into();
    entry["changes"] = json!(step.summary.as_ref().map(|summary| summary.tally));
    entry
}

fn as_text(step: &Step) -> String {
    let failure = |text: String| format!("  {FAILURE}({text}){FAILURE:#}");
    let chosen = |verb: &str, paths: &Selection| {
        format!("[{}]", words([Path::new(verb)].into_iter().chain(paths.paths())))
    };
    let what = match &step.action {
        Action::Run { command, exit, .. } => {
            words(command.iter().map(|word| &**word))
                + &match exit {
                    Exit::Code(0) => "  (exit 0)".into(),
                    Exit::Code(code) => failure(format!("exit {code}")),
                    Exit::Signal(signal) => failure(format!("signal {signal}")),
                    Exit::Running => "  (so far)".into(),
                    Exit::Unknown => failure("killed".into()),
                    Exit::Interrupted => failure("interrupted".into()),
                }
        }
        Action::Undo { to } => format!("[undo to step {to}]"),
        Action::Discard { paths } => chosen("discard", paths),
        Action::Apply { paths, .. } => chosen("apply", paths),
        Action::Fork { from } => format!("[fork of {}]", inert(from)),
    };
    let mut text =
        format!("{NUMBER}{:>3}{NUMBER:#}  {:>7}  {what}\n", step.number, age(time_of(step)));
    if let Some(summary) = &step.summary {
        let more = (summary.more > 0).then(|| format!("and {} more", summary.more));
        for line in summary.first.iter().chain(&more) {
            let _ = writeln!(text, "{:16}{}", "", line.replace(char::is_control, "?"));
        }
    }
    text
}

/// As they would be typed, as far as that is safe to show.
fn words<'a>(words: impl Iterator<Item = &'a Path>) -> String {
    let is_plain = |sign: char| sign.is_alphanumeric() || "-_./=:,+@%".contains(sign);
    let quoted =
        words.map(inert).map(|word| match !word.is_empty() && word.chars().all(is_plain) {
            true => word,
            false => format!("'{}'", word.replace('\'', r"'\''")),
        });
    let line = Vec::from_iter(quoted).join(" ");
    line.char_indices()
        .nth(LONGEST_COMMAND)
        .map_or(line.clone(), |(end, _)| format!("{}...", &line[..end]))
}
