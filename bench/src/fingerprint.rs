//! What a mount shows after a workload, in a form that contenders can be compared by.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use walkdir::WalkDir;

use crate::calls::MIB;

/// A description of each path.
#[derive(Default)]
pub(crate) struct Fingerprint(BTreeMap<PathBuf, String>);

impl Fingerprint {
    /// Notes the type, mode and size of everything under `root`.
    pub(crate) fn add_listing(&mut self, root: &Path) -> Result<()> {
        for entry in WalkDir::new(root).min_depth(1) {
            let entry = entry?;
            let metadata = entry.metadata()?;
            // A directory's size depends on which layer answers for it.
            let size = if metadata.is_dir() { 0 } else { metadata.len() };
            let facts = format!("mode {:o}, {size} bytes;", metadata.mode());
            self.note(entry.path().strip_prefix(root)?, &facts);
        }
        Ok(())
    }

    /// Notes a hash of each of the files.
    pub(crate) fn add_content(&mut self, root: &Path, paths: &[CString]) -> Result<()> {
        let mut block = Vec::with_capacity(MIB);
        for path in paths {
            let path = Path::new(OsStr::from_bytes(path.as_bytes()));
            let mut hasher = DefaultHasher::new();
            let file = File::open(root.join(path)).with_context(|| path.display().to_string())?;
            while (&file).take(MIB as u64).read_to_end(&mut block)? > 0 {
                hasher.write(&block);
                block.clear();
            }
            self.note(path, &format!("content {:016x};", hasher.finish()));
        }
        Ok(())
    }

    pub(crate) fn note(&mut self, path: &Path, facts: &str) {
        self.0.entry(path.to_owned()).or_default().push_str(facts);
    }

    /// Fails with the first path that differs.
    pub(crate) fn require_equal(&self, expected: &Self) -> Result<()> {
        for path in expected.0.keys().chain(self.0.keys()) {
            let [seen, wanted] =
                [self, expected].map(|side| side.0.get(path).map_or("absent", String::as_str));
            if seen != wanted {
                bail!("{} is [{seen}] instead of [{wanted}]", path.display());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn of(files: &[(&str, &str)]) -> Fingerprint {
        let dir = tempfile::tempdir().unwrap();
        for (name, content) in files {
            fs::write(dir.path().join(name), content).unwrap();
        }
        let mut fingerprint = Fingerprint::default();
        fingerprint.add_listing(dir.path()).unwrap();
        fingerprint.add_content(dir.path(), &[c"a".to_owned()]).unwrap();
        fingerprint
    }

    #[test]
    fn a_changed_missing_or_extra_file_is_named() {
        let expected = of(&[("a", "one"), ("b", "")]);
        of(&[("a", "one"), ("b", "")]).require_equal(&expected).unwrap();
        for (files, culprit) in [
            (&[("a", "two"), ("b", "")][..], "a is"),
            (&[("a", "one"), ("b", "longer")], "b is"),
            (&[("a", "one")], "b is [absent]"),
            (&[("a", "one"), ("b", ""), ("c", "")], "c is"),
        ] {
            let error = of(files).require_equal(&expected).unwrap_err().to_string();
            assert!(error.starts_with(culprit), "{error}");
        }
    }
}
