//! The names of the entries that an apply makes in the lower folder, and hides by whiteouts.

use std::ffi::{OsStr, OsString};

use crate::sys::random;

const PREFIX: &str = ".plyfs-apply-";
const DIGITS: usize = 16;
pub(crate) fn is_temporary(name: &OsStr) -> bool {
    let rest = name.as_encoded_bytes().strip_prefix(PREFIX.as_bytes());
    // Earlier releases used the first word alone.
    name == ".plyfs-apply"
        || rest.is_some_and(|rest| rest.len() == DIGITS && rest.iter().all(u8::is_ascii_hexdigit))
}

/// A name that nobody else has.
pub(crate) fn temporary_name() -> OsString {
    format!("{PREFIX}{:0DIGITS$x}", random()).into()
}
