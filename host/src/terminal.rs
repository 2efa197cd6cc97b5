//! Telling the user something on stderr, and names in forms that are safe to show.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Tells the user something on stderr.
pub fn note(message: impl Display) {
    to_stderr(&format!("plyfs: {message}\n"));
}

/// Writes `text` as it is.
pub fn to_stderr(text: &str) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(text.as_bytes());
}

/// `path` in a form that a terminal cannot act on and that names just one file.
pub fn inert(path: impl AsRef<Path>) -> String {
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
pub fn lossy(path: impl AsRef<Path>) -> String {
    path.as_ref().to_string_lossy().into_owned()
}
