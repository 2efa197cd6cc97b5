//! The history: one report a line, which the dashboard reads.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::report::FORMAT_VERSION;

pub(crate) struct History {
    path: PathBuf,
    file: File,
}

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

pub(crate) fn default_path() -> Result<PathBuf> {
    crate::history_path::default().context("HOME is not set; give --history FILE or --no-history")
}

impl History {
    /// Call it before the run, so that a file that will not do costs no measurements.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open = || {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            let file = File::options().create(true).read(true).append(true).open(path)?;
            let mut history = Self { path: path.to_owned(), file };
            history.read_checked()?;
            anyhow::Ok(history)
        };
        open().with_context(|| {
            format!("cannot add to {}; give another --history, or --no-history", path.display())
        })
    }

    pub(crate) fn append(mut self, report: &str) -> Result<()> {
        let mut append = || {
            self.file.lock()?;
            // A line that a crash cut short must not swallow this one.
            let cut_short = self.read_checked()?.last().is_some_and(|&byte| byte != b'\n');
            let gap = if cut_short { "\n" } else { "" };
            self.file.write_all(format!("{gap}{report}\n").as_bytes())?;
            anyhow::Ok(self.file.sync_data()?)
        };
        append().with_context(|| format!("cannot add to {}", self.path.display()))
    }

    fn read_checked(&mut self) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.file.rewind()?;
        self.file.read_to_end(&mut content)?;
        for line in content.split(|&byte| byte == b'\n') {
            if let Ok(Versioned { version }) = serde_json::from_slice(line) {
                ensure!(
                    version <= FORMAT_VERSION.into(),
                    "it has a run of version {version}, and this program writes {FORMAT_VERSION}"
                );
            }
        }
        Ok(content)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_run_gets_a_line_even_after_one_that_was_cut_short() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/history.jsonl");
        History::open(&path).unwrap().append("first").unwrap();
        File::options().append(true).open(&path).unwrap().write_all(b"{\"vers").unwrap();
        History::open(&path).unwrap().append("second").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "first\n{\"vers\nsecond\n");
    }

    #[test]
    fn a_newer_history_is_refused_and_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let opened_earlier = History::open(file.path()).unwrap();
        let content = "{\"version\":1}\n{\"version\":2}\n";
        fs::write(&file, content).unwrap();
        for error in [History::open(file.path()).err(), opened_earlier.append("{}").err()] {
            assert!(format!("{:#}", error.unwrap()).contains("version 2"));
        }
        assert_eq!(fs::read_to_string(&file).unwrap(), content);
    }
}
