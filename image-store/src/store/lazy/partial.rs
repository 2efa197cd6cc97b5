//! A compressed blob of which some ranges have arrived.
//!
//! Neither it nor its list of ranges is synced or trusted, since whoever uses its bytes checks them.
//! The list has two numbers for each change: a range that came or, backwards, one that was bad.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use super::plan::{ARRIVED, PARTIAL};
use super::ranges::Ranges;
use crate::Store;
use crate::error::Context;
use crate::oci::Digest;

const RECORD: usize = 16;

pub(super) struct Partial {
    path: PathBuf,
    file: File,
    list: File,
    list_end: u64,
    pub(super) arrived: Ranges,
}

impl Partial {
    /// Creates it if it is missing. Only one process may have it open.
    pub(super) fn open(store: &Store, key: Digest) -> io::Result<Self> {
        let [path, list] = [PARTIAL, ARRIVED].map(|kind| store.lazy_path(key, kind));
        let mut options = File::options();
        options.read(true).write(true).create(true);
        let file = options.open(&path).at(&path)?;
        let mut list = options.truncate(file.metadata()?.len() == 0).open(&list).at(&list)?;
        let (mut records, mut arrived) = (Vec::new(), Ranges::default());
        list.read_to_end(&mut records)?;
        let (numbers, _) = records.as_chunks();
        for pair in numbers.as_chunks::<2>().0 {
            let [from, to] = pair.map(u64::from_le_bytes);
            if from < to { arrived.add(from..to) } else { arrived.remove(to..from) }
        }
        Ok(Self { path, file, list, list_end: (records.len() / RECORD * RECORD) as u64, arrived })
    }

    pub(super) fn remove(store: &Store, key: Digest) -> io::Result<()> {
        let paths = [ARRIVED, PARTIAL].map(|kind| store.lazy_path(key, kind));
        paths.iter().try_for_each(|path| fs::remove_file(path).if_there().at(path).map(drop))
    }

    pub(super) fn was_pruned(&self) -> io::Result<bool> {
        Ok(self.file.metadata()?.nlink() == 0)
    }

    /// Keeps those of `bytes`, which belong at `at`, that it lacks.
    pub(super) fn add(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        while let Some(gap) = self.arrived.gap(at..at + bytes.len() as u64) {
            let part = &bytes[(gap.start - at) as usize..(gap.end - at) as usize];
            self.file.write_all_at(part, gap.start).at(&self.path)?;
            self.note([gap.start, gap.end])?;
            self.arrived.add(gap);
        }
        Ok(())
    }

    pub(super) fn forget(&mut self, range: Range<u64>) -> io::Result<()> {
        self.arrived.remove(range.clone());
        self.note([range.end, range.start])
    }

    fn note(&mut self, pair: [u64; 2]) -> io::Result<()> {
        let record = pair.map(u64::to_le_bytes);
        self.list.write_all_at(record.as_flattened(), self.list_end).at(&self.path)?;
        self.list_end += RECORD as u64;
        Ok(())
    }
}
