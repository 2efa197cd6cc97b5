//! The work folder, where files are made ready before one rename shows them.
//!
//! Whatever is staged here is deleted unless it is published. A step that a crash could leave half
//! done keeps a note here while it lasts.

pub(crate) mod owner_access;
mod stage;

use std::ffi::OsString;

pub(crate) use self::owner_access::{LIFTED, OwnerAccess};
pub(crate) use self::stage::{LINKING, Shape, Staged, Work, make, make_whiteout};

/// A note's name: its kind, then numbers.
pub(crate) fn note_name(kind: &str, numbers: &[u64]) -> OsString {
    numbers.iter().fold(kind.to_owned(), |name, number| format!("{name}:{number}")).into()
}
