//! Writing to stdout and stderr, either of which may be a closed pipe.

use std::fmt::{Display, Write as _};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::cli::Format;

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

/// Tells the user something on stderr.
pub(crate) fn note(message: impl Display) {
    to_stderr(&format!("plyfs: {message}\n"));
}

pub(crate) fn to_stderr(text: &str) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(text.as_bytes());
}

/// `path` in a form that a terminal cannot act on and that names just one file.
pub(crate) fn inert(path: impl AsRef<Path>) -> String {
    let mut text = String::new();
    for chunk in path.as_ref().as_os_str().as_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\'' | '"' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// `path` for JSON, which cannot carry bytes that are not UTF-8.
pub(crate) fn lossy(path: impl AsRef<Path>) -> String {
    path.as_ref().to_string_lossy().into_owned()
}
