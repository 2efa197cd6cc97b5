//! The load. Paths and buffers are made beforehand, so a pass is little but system calls.

use std::ffi::CString;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{self, Mode, OFlags};

use crate::calls::{
    CREATE, KIB, MIB, Pass, READ_BLOCK, delete_files, each, list, look_up_missing, numbered,
    read_files, read_on_threads, rename_files, write_file,
};
use crate::corpus::{BIG_FILE, Corpus, Scale, evenly, noise};
use crate::fio::Job;
use crate::mix::{Mix, Mixer};
use crate::programs::Program;

const APPENDED_BYTES: usize = 64;
/// The one large file that a load writes.
pub(crate) const WRITTEN_FILE: &str = "written";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Work {
    List,
    Read,
    ReadThreads,
    Missing,
    ReadBig,
    Create,
    Rename,
    Delete,
    AppendLower,
    AppendBig,
    DeleteLower,
    WriteLargeBlocks,
    WriteSmallBlocks,
    Mixed(Mix),
    Run(Program),
    Fio(Job),
}

/// Every work's operands, as paths relative to the mount's root.
pub(crate) struct Driver {
    pub(crate) scale: Scale,
    mixer: Mixer,
    read: Vec<CString>,
    missing: Vec<CString>,
    big: [CString; 1],
    created: Vec<CString>,
    renamed: Vec<CString>,
    appended: Vec<CString>,
    deleted: Vec<CString>,
    written: [CString; 1],
    /// A MiB to write.
    pub(crate) data: Vec<u8>,
}

impl Driver {
    pub(crate) fn new(corpus: &Corpus, scale: Scale) -> Result<Self> {
        let lower = |count, suffix: &[u8]| {
            evenly(&corpus.files, scale.of(count).min(corpus.files.len()))
                .map(|path| CString::new([path.as_os_str().as_bytes(), suffix].concat()))
                .collect::<Result<Vec<_>, _>>()
        };
        Ok(Self {
            scale,
            mixer: Mixer::new(corpus, scale)?,
            read: lower(4000, b"")?,
            missing: lower(4000, b".missing")?,
            big: [CString::new(BIG_FILE)?],
            created: numbered("new/created", scale.of(2000))?,
            renamed: numbered("new/renamed", scale.of(2000))?,
            appended: lower(500, b"")?,
            deleted: lower(1000, b"")?,
            written: [CString::new(WRITTEN_FILE)?],
            data: noise(MIB),
        })
    }

    /// The files whose content `work` reads or leaves behind.
    pub(crate) fn content_of(&self, work: Work) -> Result<Vec<CString>> {
        let paths: &[_] = match work {
            Work::Read | Work::ReadThreads => &self.read,
            Work::ReadBig | Work::AppendBig => &self.big,
            Work::Create => &self.created,
            Work::Rename => &self.renamed,
            Work::AppendLower => &self.appended,
            Work::WriteLargeBlocks | Work::WriteSmallBlocks | Work::Fio(_) => &self.written,
            Work::List | Work::Missing | Work::Delete | Work::DeleteLower => &[],
            Work::Mixed(mix) => return self.mixer.operands(mix),
            Work::Run(program) => return program.products(self.scale),
        };
        Ok(paths.to_vec())
    }

    /// Does one pass of `work` in the tree at `merged`, which is open as `root`.
    pub(crate) fn run(&self, work: Work, merged: &Path, root: BorrowedFd) -> Result<Pass> {
        let mut buffer = vec![1; MIB];
        let write = |paths: &[CString], flags, block: usize, count| {
            each(paths, |path| write_file(root, path, flags, &self.data[..block], count))
        };
        let write_one = |mebibytes, block| {
            Pass::of(|| write(&self.written, CREATE, block, self.scale.of(mebibytes * MIB / block)))
        };
        let append = |paths| Pass::of(|| write(paths, OFlags::APPEND, APPENDED_BYTES, 1));
        match work {
            Work::List => Pass::of(|| list(root, c".")),
            Work::Read => Pass::of(|| read_files(root, &self.read, &mut buffer[..READ_BLOCK])),
            Work::ReadThreads => Pass::self_timed(|| read_on_threads(root, &self.read)),
            Work::Missing => Pass::of(|| each(&self.missing, |path| look_up_missing(root, path))),
            Work::ReadBig => Pass::of(|| read_files(root, &self.big, &mut buffer)),
            Work::Create => Pass::of(|| {
                fs::mkdirat(root, "new", Mode::from(0o755))?;
                write(&self.created, CREATE, 4 * KIB, 1)
            }),
            Work::Rename => Pass::of(|| rename_files(root, &self.created, &self.renamed)),
            Work::Delete => Pass::of(|| delete_files(root, &self.renamed)),
            Work::AppendLower => append(&self.appended),
            Work::AppendBig => append(&self.big),
            Work::DeleteLower => Pass::of(|| delete_files(root, &self.deleted)),
            Work::WriteLargeBlocks => write_one(128, MIB),
            Work::WriteSmallBlocks => write_one(32, 4 * KIB),
            Work::Mixed(mix) => self.mixer.run(mix, root, &self.data),
            Work::Run(program) => program.run(merged),
            Work::Fio(job) => job.run(merged, self.scale),
        }
    }
}
