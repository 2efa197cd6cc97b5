//! A choice among the paths of a tree.

use std::path::{Path, PathBuf};

/// Paths relative to the root, each with all beneath it. They have no `.` or `..`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Paths(Vec<PathBuf>);

/// How a path stands to the chosen ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Relation {
    Within,
    /// A chosen path lies beneath it.
    Above,
    Apart,
}

impl Paths {
    /// The whole tree.
    pub fn all() -> Self {
        Self(vec![PathBuf::new()])
    }

    /// Whether `path` is chosen.
    pub fn covers(&self, path: &Path) -> bool {
        self.0.iter().any(|chosen| path.starts_with(chosen))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(AsRef::as_ref)
    }

    pub(crate) fn relation(&self, path: &Path) -> Relation {
        if self.covers(path) {
            Relation::Within
        } else if self.0.iter().any(|chosen| chosen.starts_with(path)) {
            Relation::Above
        } else {
            Relation::Apart
        }
    }
}

impl FromIterator<PathBuf> for Paths {
    fn from_iter<T: IntoIterator<Item = PathBuf>>(paths: T) -> Self {
        Self(paths.into_iter().collect())
    }
}
