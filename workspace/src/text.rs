//! A user's name or word, as it is stored and sent.

use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// In JSON it is a string or, if it is not UTF-8, an array of bytes.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Text(OsString);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Unicode(String),
    Bytes(Vec<u8>),
}

impl Text {
    pub fn new(text: impl AsRef<OsStr>) -> Self {
        Self(text.as_ref().into())
    }
}

impl Deref for Text {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.as_ref()
    }
}

impl From<Stored> for Text {
    fn from(stored: Stored) -> Self {
        Self(match stored {
            Stored::Unicode(text) => text.into(),
            Stored::Bytes(bytes) => OsString::from_vec(bytes),
        })
    }
}

impl From<Text> for Stored {
    fn from(Text(text): Text) -> Self {
        text.into_string().map_or_else(|other| Self::Bytes(other.into_vec()), Self::Unicode)
    }
}
