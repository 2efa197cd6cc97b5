//! Why a configuration is refused. Every message names the cause and the way out.

use std::path::PathBuf;
use std::{fmt, io};

/// The part that a folder plays in an overlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A read-only layer.
    Lower,
    /// A layer that holds only file data.
    Data,
    /// The writable layer.
    Upper,
    /// The staging folder.
    Work,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lower => "lower layer",
            Self::Data => "data layer",
            Self::Upper => "upper layer",
            Self::Work => "work folder",
        })
    }
}

/// A fault in the options or the layers. Nothing has been touched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant and fields")]
pub enum ConfigError {
    #[error("unknown option {name:?}; {}", spelling_hint(*suggestion))]
    UnknownOption { name: String, suggestion: Option<&'static str> },
    #[error("bad option {option:?}: {expected}")]
    BadValue { option: String, expected: String },
    #[error("option {option:?} is not supported: {reason}; leave it out")]
    Unsupported { option: String, reason: &'static str },
    #[error("metacopy=on needs redirect_dir=on, but redirect_dir={0} was given; leave one out")]
    MetacopyConflict(&'static str),
    #[error("there is no lower layer; name one with --lower DIR or -o lowerdir=DIR")]
    NoLower,
    #[error("{role} {path:?} does not exist; create it or correct the path")]
    Missing { role: Role, path: PathBuf },
    #[error("{role} {path:?} is not a directory; name a directory instead")]
    NotDirectory { role: Role, path: PathBuf },
    #[error("{role} {path:?} cannot be reached: {cause}; check the folders that lead to it")]
    Unreachable { role: Role, path: PathBuf, cause: io::Error },
    #[error("{role} {path:?} cannot be {access}: {cause}; give yourself access or choose another")]
    NoAccess { role: Role, path: PathBuf, access: &'static str, cause: io::Error },
    #[error(
        "upper layer {upper:?} and work folder {work:?} are on different {kind}, so files cannot \
         be renamed between them; put both in one folder, such as DIR/upper and DIR/work"
    )]
    Apart { upper: PathBuf, work: PathBuf, kind: &'static str },
    #[error("{role} {path:?} {relation} {other_role} {other:?}; use folders that do not overlap")]
    Overlap { role: Role, path: PathBuf, relation: &'static str, other_role: Role, other: PathBuf },
}

fn spelling_hint(suggestion: Option<&str>) -> String {
    match suggestion {
        Some(name) => format!("did you mean {name:?}?"),
        None => {
            "`plyfs mount --help` lists the options, and a comma in a path is written \\,".into()
        }
    }
}
