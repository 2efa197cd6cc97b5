//! A list of changes, for people and for programs.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plyfs_overlay::{Change, ChangeKind};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use plyfs_host::terminal::{inert, lossy};

#[derive(Default, Serialize, Deserialize)]
pub struct Listing(Vec<Line>);

#[derive(Serialize, Deserialize)]
struct Line {
    kind: Kind,
    path: OsString,
    /// Only for a rename.
    from: Option<OsString>,
    is_dir: bool,
    /// How many entries a deleted folder held.
    #[serde(default)]
    held: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Added,
    Modified,
    Deleted,
    Renamed,
    Metadata,
}

/// How many changes there are of each kind.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    pub added: usize,
    pub modified: usize,
    pub deleted: usize,
    pub renamed: usize,
    pub metadata: usize,
}

impl From<Vec<Change>> for Listing {
    fn from(changes: Vec<Change>) -> Self {
        Self(changes.into_iter().map(Line::from).collect())
    }
}

impl From<Change> for Line {
    fn from(change: Change) -> Self {
        Self {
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
            held: change.held,
        }
    }
}

impl Listing {
    /// Adds the changes of a layer over `root`. Those in `folder` come first, and are relative to it.
    pub(crate) fn add(&mut self, changes: Vec<Change>, root: &Path, folder: &Path) {
        let place = |path: &mut OsString| {
            let whole: PathBuf = root.join(&path).components().collect();
            *path = match whole.strip_prefix(folder) {
                Ok(inner) if inner.as_os_str().is_empty() => ".".into(),
                Ok(inner) => inner.into(),
                Err(_) => whole.into(),
            };
        };
        let mut lines = Self::from(changes).0;
        for line in lines.iter_mut().filter(|_| root != folder) {
            [&mut line.path].into_iter().chain(&mut line.from).for_each(place);
        }
        lines.splice(..0, self.0.drain(..));
        if root != folder {
            lines.sort_by(|a, b| a.order().cmp(&b.order()));
        }
        self.0 = lines;
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// "1 change", "2 changes".
    pub fn count(&self) -> String {
        format!("{} change{}", self.0.len(), if self.0.len() == 1 { "" } else { "s" })
    }

    pub fn tally(&self) -> Tally {
        let count = |kind| self.0.iter().filter(|line| line.kind == kind).count();
        let [added, modified, deleted, renamed, metadata] =
            [Kind::Added, Kind::Modified, Kind::Deleted, Kind::Renamed, Kind::Metadata].map(count);
        Tally { added, modified, deleted, renamed, metadata }
    }

    /// With the old names of what was renamed.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().flat_map(Line::names)
    }

    /// How many of the changes lie outside the folder.
    pub fn outside(&self) -> usize {
        self.0.len() - self.inside()
    }

    /// The changes in the folder.
    pub fn json(&self) -> Json<'_> {
        Json(&self.0[..self.inside()])
    }

    /// The changes elsewhere.
    pub fn outside_json(&self) -> Json<'_> {
        Json(&self.0[self.inside()..])
    }

    fn inside(&self) -> usize {
        self.0.partition_point(|line| !line.is_outside())
    }

    /// The text in which a new or deleted tree is one line with a count.
    pub fn for_terminal(&self) -> String {
        self.trees().map(|(text, _)| text + "\n").collect()
    }

    /// The lines of [`for_terminal`](Self::for_terminal), each with the paths that stand for it. A
    /// folder's own attributes cannot be chosen without all that is in it, so they are left out.
    pub fn choices(&self) -> impl Iterator<Item = (String, Vec<&Path>)> {
        let trees = self.trees().filter(|(_, line)| !(line.is_dir && line.kind == Kind::Metadata));
        trees.map(|(text, line)| (text, line.names().collect()))
    }

    fn trees(&self) -> impl Iterator<Item = (String, &Line)> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (line, after) = rest.split_first()?;
            let is_part = |other: &&Line| {
                (line.kind, other.kind) == (Kind::Added, Kind::Added)
                    && Path::new(&other.path).starts_with(&line.path)
            };
            let parts = after.iter().take_while(is_part).count();
            rest = &after[parts..];
            let text = match parts as u64 + line.held {
                0 => line.to_string(),
                1 => format!("{line} (1 entry)"),
                count => format!("{line} ({count} entries)"),
            };
            Some((text, line))
        })
    }

    /// Names as they are, each ended by a NUL. As with git, a rename gives the new name first.
    pub fn nul_terminated(&self) -> Vec<u8> {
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
    fn names(&self) -> impl Iterator<Item = &Path> {
        [&self.path].into_iter().chain(&self.from).map(Path::new)
    }

    fn is_outside(&self) -> bool {
        Path::new(&self.path).is_absolute()
    }

    fn order(&self) -> (bool, &Path) {
        (self.is_outside(), self.path.as_ref())
    }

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
        if self.is_dir && self.path != "/" { "/" } else { "" }
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Or a name could pass for the arrow of a rename.
        let name = |path| inert(path).replace(" -> ", " -\\x3e ") + self.slash();
        let from = self.from.as_ref().map(|from| name(from) + " -> ").unwrap_or_default();
        write!(f, "{}{from}{}", self.code(), name(&self.path))
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

/// An array whose entries are made as they are written, since each takes a kilobyte.
pub struct Json<'a>(&'a [Line]);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|line| {
            let mut entry =
                json!({"path": lossy(&line.path), "kind": line.kind, "is_dir": line.is_dir});
            if let Some(from) = &line.from {
                entry["from"] = lossy(from).into();
            }
            entry
        }))
    }
}
