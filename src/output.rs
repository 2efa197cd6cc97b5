//! Writing to stdout and stderr, either of which may be a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
pub(crate) use plyfs_host::terminal::*;
use serde::Serialize;

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct Format {
    /// Report as JSON
    #[arg(long)]
    pub json: bool,
}

/// "1 layer", "2 layers".
pub(crate) fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

/// Prints a report to stdout.
pub(crate) fn print(format: Format, json: &impl Serialize, text: impl Display) -> Result<()> {
    let report = match format.json {
        true => serde_json::to_string(json)? + "\n",
        false => text.to_string(),
    };
    print_bytes(report.as_bytes())
}

pub(crate) fn print_bytes(report: &[u8]) -> Result<()> {
    unless_closed(io::stdout().write_all(report).and_then(|()| io::stdout().flush()))
}

/// Judges a write to stdout. A reader that has left wants no more, which is no error.
pub(crate) fn unless_closed(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}

/// `word` as a shell would have to be given it.
pub(crate) fn shell_word(word: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || ",-./=_".contains(letter);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
