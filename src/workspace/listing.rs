//! A list of changes, for people and for programs.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use plyfs_overlay::{Change, ChangeKind};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::output::{inert, lossy};

#[derive(Serialize, Deserialize)]
pub(crate) struct Listing(Vec<Line>);

#[derive(Serialize, Deserialize)]
struct Line {
    kind: Kind,
    path: OsString,
    /// Only for a rename.
    from: Option<OsString>,
    is_dir: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Added,
    Modified,
    Deleted,
    Renamed,
    Metadata,
}

impl From<Vec<Change>> for Listing {
    fn from(changes: Vec<Change>) -> Self {
        let line = |change: Change| Line {
            kind: match change.kind {
                ChangeKind::Added => Kind::Added,
                ChangeKind::Deleted => Kind::Deleted,
                ChangeKind::Renamed => Kind::Renamed,
                ChangeKind::Metadata => Kind::Metadata,
                _ => Kind::Modified,
            },
            path: change.path.into(),
            from: change.from.filter(|_| change.kind == ChangeKind::Renamed).map(Into::into),
            is_dir: change.is_dir,
        };
        Self(changes.into_iter().map(line).collect())
    }
}

impl Listing {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// "1 change", "2 changes".
    pub(crate) fn count(&self) -> String {
        format!("{} change{}", self.0.len(), if self.0.len() == 1 { "" } else { "s" })
    }

    pub(crate) fn json(&self) -> Vec<Value> {
        let entry = |line: &Line| {
            let mut entry =
                json!({"path": lossy(&line.path), "kind": line.kind, "is_dir": line.is_dir});
            if let Some(from) = &line.from {
                entry["from"] = lossy(from).into();
            }
            entry
        };
        self.0.iter().map(entry).collect()
    }

    /// Names as they are, each ended by a NUL. As with git, a rename gives the new name first.
    pub(crate) fn nul_terminated(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for line in &self.0 {
            bytes.extend(line.code().bytes());
            for name in [&line.path].into_iter().chain(&line.from) {
                bytes.extend([name.as_bytes(), line.slash().as_bytes(), b"\0"].concat());
            }
        }
        bytes
    }
}

impl Line {
    fn code(&self) -> &'static str {
        match self.kind {
            Kind::Added => "A  ",
            Kind::Modified => "M  ",
            Kind::Deleted => "D  ",
            Kind::Renamed => "R  ",
            Kind::Metadata => "m  ",
        }
    }

    fn slash(&self) -> &'static str {
        if self.is_dir { "/" } else { "" }
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in &self.0 {
            // Or a name could pass for the arrow of a rename.
            let name = |path| inert(path).replace(" -> ", " -\\x3e ") + line.slash();
            let from = line.from.as_ref().map(|from| name(from) + " -> ").unwrap_or_default();
            writeln!(f, "{}{from}{}", line.code(), name(&line.path))?;
        }
        Ok(())
    }
}
