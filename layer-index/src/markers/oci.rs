//! Deletions as container tools mark them in an unpacked layer. Not a stable interface.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// Starts the name of a file that hides the rest of that name in the layers below.
const WHITEOUT_PREFIX: &str = ".wh.";
/// A file that makes its directory opaque.
pub const OPAQUE_FILE: &str = ".wh..wh..opq";
/// Attributes that make a directory opaque, whichever namespace the mount uses.
pub const OPAQUE_KEYS: [&str; 3] =
    ["user.fuseoverlayfs.opaque", "user.overlay.opaque", "trusted.overlay.opaque"];

pub fn is_marker(name: &OsStr) -> bool {
    hidden_by(name).is_some()
}

/// The name that `name` hides, if it is a marker.
pub fn hidden_by(name: &OsStr) -> Option<&OsStr> {
    name.as_bytes().strip_prefix(WHITEOUT_PREFIX.as_bytes()).map(OsStr::from_bytes)
}

pub fn whiteout_of(name: &OsStr) -> OsString {
    [WHITEOUT_PREFIX.as_ref(), name].into_iter().collect()
}
