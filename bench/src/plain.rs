//! The bare filesystem's tree: a copy of the merged layers that shares no file with them. It is made
//! once in a run, and after a load only what changed is put back.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use walkdir::WalkDir;

use crate::trees::copy;

/// An inode number, a size and a change time.
type Stamp = (u64, u64, i64, i64);

pub(crate) struct Plain {
    pub(crate) root: PathBuf,
    /// For each file, its origin and how the copy was left.
    files: BTreeMap<PathBuf, (PathBuf, Option<Stamp>)>,
    folders: BTreeSet<PathBuf>,
}

fn stamp(metadata: &Metadata) -> Option<Stamp> {
    Some((metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec()))
}

impl Plain {
    pub(crate) fn new(root: PathBuf, origins: BTreeMap<PathBuf, PathBuf>) -> Result<Self> {
        let files: BTreeMap<_, _> =
            origins.into_iter().map(|(path, origin)| (root.join(path), (origin, None))).collect();
        let folders = files.keys().flat_map(|path| path.ancestors().skip(1));
        let mut plain = Self { folders: folders.map(Path::to_owned).collect(), root, files };
        plain.restore()?;
        Ok(plain)
    }

    pub(crate) fn restore(&mut self) -> Result<()> {
        let mut intact = BTreeSet::new();
        for entry in WalkDir::new(&self.root).min_depth(1).contents_first(true) {
            let entry = entry?;
            let left_as = self.files.get(entry.path()).and_then(|&(_, stamp)| stamp);
            if entry.file_type().is_dir() {
                if !self.folders.contains(entry.path()) {
                    fs::remove_dir(entry.path())?;
                }
            } else if left_as == stamp(&entry.metadata()?) {
                intact.insert(entry.into_path().into_os_string());
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        for (path, (origin, left_as)) in &mut self.files {
            if !intact.contains(path.as_os_str()) {
                copy(origin, path)?;
                *left_as = stamp(&path.metadata()?);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fingerprint::Fingerprint;

    #[test]
    fn changes_are_undone_and_never_reach_the_layer() {
        let [layer, root] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let names = ["changed", "deleted", "kept"];
        names.iter().for_each(|name| fs::write(layer.path().join(name), name).unwrap());
        let listing = |root: &Path| {
            let mut seen = Fingerprint::default();
            seen.add_listing(root).map(|()| seen).unwrap()
        };
        let expected = listing(layer.path());
        let origins = names.map(|name| (name.into(), layer.path().join(name)));
        let mut plain = Plain::new(root.path().to_owned(), origins.into()).unwrap();

        fs::write(root.path().join("changed"), "something else").unwrap();
        fs::remove_file(root.path().join("deleted")).unwrap();
        fs::create_dir(root.path().join("new")).unwrap();
        fs::write(root.path().join("new/file"), "").unwrap();
        listing(layer.path()).require_equal(&expected).unwrap();
        plain.restore().unwrap();
        listing(root.path()).require_equal(&expected).unwrap();
    }
}
