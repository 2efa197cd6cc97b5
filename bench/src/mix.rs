//! The loads of the `sandbox` and `sizes` groups.

use std::ffi::CString;
use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::slice;

use anyhow::Result;
use rustix::fs::{self, Mode, OFlags};

use crate::calls::{
    CREATE, KIB, MIB, Pass, READ_BLOCK, Tally, delete_files, each, list, numbered, open,
    read_files, read_on_threads, rename_files, write_file,
};
use crate::corpus::{Corpus, Scale, scramble};
use crate::driver::WRITTEN_FILE;
use crate::sys;

pub(crate) const SIZES: [usize; 6] = [1, KIB, 4 * KIB, 8 * KIB, 50 * KIB, 100 * KIB];
pub(crate) const FILES_OF_A_SIZE: usize = 500;
/// Once through the files of a size is too short to time.
const READS_OF_A_FILE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mix {
    Scan,
    ReadSources,
    ReadSourcesOnThreads,
    ReadAtRandom,
    Walk,
    Make { count: usize, size: usize },
    WriteAndSync,
    ReadBack,
    MapBack,
    DeleteMade,
    RenameMade,
    ReadAndWrite,
    ReadSize(usize),
}

pub(crate) struct Mixer {
    scale: Scale,
    /// The `.py` files.
    sources: Vec<CString>,
}

/// The files that are there to be deleted or renamed.
pub(crate) const MAKE_SMALL: Mix = Mix::Make { count: 1000, size: 4 * KIB };

/// Where the lower layers have the files of `size` bytes, less their number.
pub(crate) fn stem_of_size(size: usize) -> String {
    format!("{size}/file")
}

impl Mixer {
    pub(crate) fn new(corpus: &Corpus, scale: Scale) -> Result<Self> {
        let paths = corpus.files.iter().map(|path| path.as_os_str().as_bytes());
        let sources = paths.filter(|path| path.ends_with(b".py")).map(CString::new);
        Ok(Self { scale, sources: sources.collect::<Result<_, _>>()? })
    }

    /// The files that `mix` reads, or those that it leaves behind.
    pub(crate) fn operands(&self, mix: Mix) -> Result<Vec<CString>> {
        match mix {
            Mix::Scan | Mix::Walk | Mix::DeleteMade => Ok(Vec::new()),
            Mix::ReadSources | Mix::ReadSourcesOnThreads => Ok(self.sources.clone()),
            Mix::ReadAtRandom => Ok(self.at_random(200)),
            Mix::Make { count, .. } => numbered("new/made", self.scale.of(count)),
            Mix::ReadAndWrite => numbered("new/made", self.scale.of(500)),
            Mix::RenameMade => numbered("new/renamed", self.scale.of(1000)),
            Mix::WriteAndSync | Mix::ReadBack | Mix::MapBack => {
                Ok(vec![CString::new(WRITTEN_FILE)?])
            }
            Mix::ReadSize(size) => numbered(&stem_of_size(size), self.scale.of(FILES_OF_A_SIZE)),
        }
    }

    /// Different sources, in an order that is the same on every run.
    fn at_random(&self, count: usize) -> Vec<CString> {
        let mut order: Vec<_> = self.sources.iter().enumerate().collect();
        order.sort_by_key(|&(index, _)| scramble(index));
        order.into_iter().cycle().take(self.scale.of(count)).map(|(_, path)| path.clone()).collect()
    }

    pub(crate) fn run(&self, mix: Mix, root: BorrowedFd, data: &[u8]) -> Result<Pass> {
        let paths = &self.operands(mix)?;
        let buffer = &mut vec![1; READ_BLOCK];
        let make_folder = || fs::mkdirat(root, "new", Mode::from(0o755));
        let made = &self.operands(MAKE_SMALL)?;
        match mix {
            Mix::Scan => Pass::of(|| list(root, c"python")),
            Mix::Walk => Pass::of(|| list(root, c"folders")),
            Mix::ReadSources | Mix::ReadAtRandom | Mix::ReadBack => {
                Pass::of(|| read_files(root, paths, buffer))
            }
            Mix::ReadSourcesOnThreads => Pass::self_timed(|| read_on_threads(root, paths)),
            Mix::ReadSize(_) => {
                let repeated = [paths.as_slice(); READS_OF_A_FILE].concat();
                Pass::of(|| read_files(root, &repeated, buffer))
            }
            Mix::Make { size, .. } => Pass::of(|| {
                make_folder()?;
                each(paths, |path| write_file(root, path, CREATE, &data[..size], 1))
            }),
            Mix::WriteAndSync => Pass::of(|| {
                each(paths, |path| {
                    let mut file = File::from(open(root, path, CREATE | OFlags::WRONLY)?);
                    (0..self.scale.of(16)).try_for_each(|_| file.write_all(data))?;
                    file.sync_all()?;
                    Ok(self.scale.of(16) * MIB)
                })
            }),
            Mix::MapBack => Pass::of(|| {
                each(paths, |path| {
                    let mapped = sys::map(&open(root, path, OFlags::RDONLY)?.into())?;
                    for block in mapped.chunks(READ_BLOCK) {
                        buffer[..block.len()].copy_from_slice(block);
                        black_box(&mut *buffer);
                    }
                    Ok(mapped.len())
                })
            }),
            Mix::DeleteMade => Pass::of(|| delete_files(root, made)),
            Mix::RenameMade => Pass::of(|| rename_files(root, made, paths)),
            Mix::ReadAndWrite => {
                let sources = self.at_random(500);
                Pass::of(|| {
                    make_folder()?;
                    let mut tally = Tally::default();
                    for (source, target) in sources.iter().zip(paths) {
                        tally.add(read_files(root, slice::from_ref(source), buffer)?);
                        tally.bytes += write_file(root, target, CREATE, &data[..4 * KIB], 1)?;
                        tally.items += 1;
                    }
                    Ok(tally)
                })
            }
        }
    }
}
