//! A workspace's history: a header and then one step to a line, in JSON. It is only appended to.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Listing, Selection, Tally, Text};

pub(super) const VERSION: u32 = 1;
/// How many of its changes a step names in the log.
const NAMED_CHANGES: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Header {
    pub version: u32,
    /// Starts the names of the workspace's own steps and layers.
    pub id: String,
    pub folder: Text,
    /// Tells the folder from one that takes its place.
    pub folder_birth: Option<Duration>,
    /// The real folder under the layers: `/`, or `folder` where a view holds that alone.
    pub root: Text,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    /// From 1.
    pub number: usize,
    /// A fork keeps the ids of the steps that it inherits.
    pub(super) id: String,
    /// When it began, in seconds since 1970.
    pub time: u64,
    #[serde(flatten)]
    pub action: Action,
    /// `None` where the changes were not listed.
    pub summary: Option<Summary>,
    /// The state that it left, topmost first.
    pub(super) layers: Vec<Layer>,
    /// Numbers the last layers that were made. It only moves in steps that are synced.
    pub(super) serial: u64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "lowercase")]
pub enum Action {
    Run {
        command: Vec<Text>,
        exit: Exit,
        /// Whether the first of the step's layers holds what the command wrote.
        sealed: bool,
    },
    Undo {
        to: usize,
    },
    Discard {
        paths: Selection,
    },
    Apply {
        paths: Selection,
        /// It shows the real files as they were before.
        reverse: Layer,
    },
    Fork {
        from: String,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The command went on, and its further changes belong to later steps.
    Running,
    /// The `plyfs run` that kept it was killed.
    Unknown,
    /// The server was killed, or the power was cut. The next step undoes this one.
    Interrupted,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Summary {
    #[serde(flatten)]
    pub tally: Tally,
    /// The first lines of the list of changes, safe to show.
    pub first: Vec<String>,
    /// How many further lines that has.
    pub more: usize,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub(super) name: String,
    pub(super) entries: u64,
    pub(super) bytes: u64,
}

impl Summary {
    pub(super) fn of(changes: &Listing) -> Self {
        let text = changes.for_terminal();
        let first = text.lines().take(NAMED_CHANGES).map(Into::into).collect();
        let more = text.lines().count().saturating_sub(NAMED_CHANGES);
        Self { tally: changes.tally(), first, more }
    }
}

impl Step {
    /// Whether an undo of it would show other files.
    pub(super) fn changes_view(&self) -> bool {
        !matches!(self.action, Action::Apply { .. } | Action::Fork { .. })
            && self.summary.as_ref().is_none_or(|summary| !summary.first.is_empty())
    }

    pub(super) fn reverse(&self) -> Option<&Layer> {
        let Action::Apply { reverse, .. } = &self.action else { return None };
        Some(reverse)
    }
}

pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

pub(super) fn read_header(path: &Path) -> Result<Header> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let mut line = Vec::new();
    BufReader::new(File::open(path)?).read_until(b'\n', &mut line)?;
    let damaged = || format!("the first line of {path:?} is damaged");
    let Versioned { version } = serde_json::from_slice(&line).with_context(damaged)?;
    ensure!(version == VERSION, "it is stored in version {version}; use a newer plyfs");
    serde_json::from_slice(&line).with_context(damaged)
}

pub(super) fn read_steps(path: &Path) -> Result<Vec<Step>> {
    Ok(read(path)?.0)
}

/// Also returns the length of the lines that count. A crash may have left part of one after them.
fn read(path: &Path) -> Result<(Vec<Step>, u64)> {
    let text = fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let (mut steps, mut length) = (Vec::new(), 0);
    for (number, line) in lines.take_while(|it| it.ends_with(b"\n") && !it.contains(&0)).enumerate()
    {
        length += line.len() as u64;
        if number > 0 {
            let step = serde_json::from_slice(line).ok().filter(|it: &Step| it.number == number);
            steps
                .push(step.with_context(|| format!("line {} of {path:?} is damaged", number + 1))?);
        }
    }
    Ok((steps, length))
}

fn lines<T: Serialize>(items: &[T]) -> Result<String> {
    items.iter().map(|item| Ok(serde_json::to_string(item)? + "\n")).collect()
}

pub(super) fn create(path: &Path, header: &Header, steps: &[Step]) -> Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all((lines(&[header])? + &lines(steps)?).as_bytes())?;
    Ok(file.sync_all()?)
}

/// The end of a journal, for the one process that may add to it.
pub(super) struct Journal {
    file: File,
    length: u64,
    pub last: Option<Step>,
}

impl Journal {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let ((mut steps, length), file) = (read(path)?, File::options().write(true).open(path)?);
        if file.metadata()?.len() > length {
            file.set_len(length)?;
        }
        Ok(Self { file, length, last: steps.pop() })
    }

    /// A step that leaves the state as it was is not worth a wait for the disk.
    pub(super) fn append(&mut self, steps: &[Step]) -> Result<()> {
        let (layers, serial) =
            self.last.as_ref().map_or((&[][..], 0), |it| (&it.layers, it.serial));
        let matters = steps.iter().any(|step| step.layers != layers || step.serial != serial);
        let text = lines(steps)?;
        let written = self.file.write_all_at(text.as_bytes(), self.length);
        if let Err(error) =
            written.and_then(|()| if matters { self.file.sync_data() } else { Ok(()) })
        {
            self.file.set_len(self.length).context("cannot take back a part of a step")?;
            return Err(error).context("cannot write the journal");
        }
        self.length += text.len() as u64;
        self.last = steps.last().cloned().or(self.last.take());
        Ok(())
    }
}
