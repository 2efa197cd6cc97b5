//! The load. Paths and buffers are made beforehand, so a pass is little but system calls.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;

use crate::args::STANDARD_FILES;
use crate::corpus::{BIG_FILE, Corpus, evenly, noise};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;
const THREADS: usize = 4;
/// What `cat` reads at a time.
const READ_BLOCK: usize = 128 * KIB;
/// What glibc's `readdir` reads at a time.
const DIRECTORY_BLOCK: usize = 32 * KIB;
const APPENDED_BYTES: usize = 64;
const NEW_DIRECTORY: &str = "new";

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
    DeleteLower,
    WriteLargeBlocks,
    WriteSmallBlocks,
}

/// What a pass did: cheap enough to count while timed, and the same on every correct filesystem.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    pub(crate) items: usize,
    pub(crate) bytes: usize,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.items += other.items;
        self.bytes += other.bytes;
    }
}

/// An amount that is stated for the standard corpus, for one of `files` files.
fn scaled(amount: usize, files: usize) -> usize {
    (amount * files).div_ceil(STANDARD_FILES)
}

pub(crate) fn big_file_size(files: usize) -> usize {
    scaled(128, files) * MIB
}

/// Every work's operands, as paths relative to the mount's root.
pub(crate) struct Driver {
    read: Vec<CString>,
    missing: Vec<CString>,
    big: [CString; 1],
    created: Vec<CString>,
    renamed: Vec<CString>,
    appended: Vec<CString>,
    deleted: Vec<CString>,
    written: [CString; 1],
    large_blocks: usize,
    small_blocks: usize,
    data: Vec<u8>,
}

impl Driver {
    pub(crate) fn new(corpus: &Corpus) -> Result<Self> {
        let scale = |amount| scaled(amount, corpus.files.len());
        let lower = |count, suffix: &[u8]| {
            evenly(&corpus.files, scale(count))
                .map(|path| CString::new([path.as_os_str().as_bytes(), suffix].concat()))
                .collect::<Result<Vec<_>, _>>()
        };
        let new = |stem| {
            (0..scale(2000))
                .map(|index| CString::new(format!("{NEW_DIRECTORY}/{stem}-{index}")))
                .collect::<Result<Vec<_>, _>>()
        };
        Ok(Self {
            read: lower(4000, b"")?,
            missing: lower(4000, b".missing")?,
            big: [CString::new(BIG_FILE)?],
            created: new("created")?,
            renamed: new("renamed")?,
            appended: lower(500, b"")?,
            deleted: lower(1000, b"")?,
            written: [c"written".to_owned()],
            large_blocks: scale(128),
            small_blocks: scale(32 * MIB / (4 * KIB)),
            data: noise(MIB),
        })
    }

    /// The files whose content `work` reads or leaves behind.
    pub(crate) fn content_of(&self, work: Work) -> &[CString] {
        match work {
            Work::Read | Work::ReadThreads => &self.read,
            Work::ReadBig => &self.big,
            Work::Create => &self.created,
            Work::Rename => &self.renamed,
            Work::AppendLower => &self.appended,
            Work::WriteLargeBlocks | Work::WriteSmallBlocks => &self.written,
            Work::List | Work::Missing | Work::Delete | Work::DeleteLower => &[],
        }
    }

    /// Does one pass of `work` in the tree at `root`.
    pub(crate) fn run(&self, work: Work, root: BorrowedFd) -> Result<(Duration, Tally)> {
        let mut buffer = vec![1; MIB];
        let create = OFlags::CREATE | OFlags::EXCL;
        let write = |paths: &[CString], flags, block: usize, count| {
            each(paths, |path| write_file(root, path, flags, &self.data[..block], count))
        };
        let unlink = |path: &CStr| Ok(fs::unlinkat(root, path, AtFlags::empty()).map(|()| 0)?);

        let start = Instant::now();
        let tally = match work {
            Work::List => list(root, c".")?,
            Work::Read => read_files(root, &self.read, &mut buffer[..READ_BLOCK])?,
            Work::ReadThreads => return read_on_threads(root, &self.read),
            Work::Missing => each(&self.missing, |path| look_up_missing(root, path))?,
            Work::ReadBig => read_files(root, &self.big, &mut buffer)?,
            Work::Create => {
                fs::mkdirat(root, NEW_DIRECTORY, Mode::from(0o755))?;
                write(&self.created, create, 4 * KIB, 1)?
            }
            Work::Rename => {
                let mut targets = self.renamed.iter();
                each(&self.created, |path| {
                    fs::renameat(root, path, root, targets.next().context("no new name")?)?;
                    Ok(0)
                })?
            }
            Work::Delete => each(&self.renamed, unlink)?,
            Work::AppendLower => write(&self.appended, OFlags::APPEND, APPENDED_BYTES, 1)?,
            Work::DeleteLower => each(&self.deleted, unlink)?,
            Work::WriteLargeBlocks => write(&self.written, create, MIB, self.large_blocks)?,
            Work::WriteSmallBlocks => write(&self.written, create, 4 * KIB, self.small_blocks)?,
        };
        Ok((start.elapsed(), tally))
    }
}

/// Applies `action`, which returns the bytes that it moved, to every path.
fn each(paths: &[CString], mut action: impl FnMut(&CStr) -> Result<usize>) -> Result<Tally> {
    let mut bytes = 0;
    for path in paths {
        bytes += action(path).with_context(|| format!("{path:?}"))?;
    }
    Ok(Tally { items: paths.len(), bytes })
}

fn open(dir: BorrowedFd, path: &CStr, flags: OFlags) -> Result<OwnedFd> {
    Ok(fs::openat(dir, path, flags | OFlags::CLOEXEC, Mode::from(0o644))?)
}

fn list(parent: BorrowedFd, name: &CStr) -> Result<Tally> {
    let dir = open(parent, name, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let mut buffer = [MaybeUninit::uninit(); DIRECTORY_BLOCK];
    let mut entries = RawDir::new(&dir, &mut buffer);
    let mut tally = Tally::default();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let context = || format!("{name:?}");
        let stat = fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW).with_context(context)?;
        tally.items += 1;
        if FileType::from_raw_mode(stat.st_mode).is_dir() {
            tally.add(list(dir.as_fd(), name).with_context(context)?);
        } else {
            tally.bytes += stat.st_size as usize;
        }
    }
    Ok(tally)
}

fn read_files(root: BorrowedFd, paths: &[CString], buffer: &mut [u8]) -> Result<Tally> {
    each(paths, |path| {
        let file = open(root, path, OFlags::RDONLY)?;
        let size = fs::fstat(&file)?.st_size as usize;
        let mut total = 0;
        loop {
            match rustix::io::read(&file, &mut *buffer)? {
                0 if total == size => return Ok(total),
                0 => bail!("read {total} bytes of {size}"),
                count => total += count,
            }
        }
    })
}

/// Shares `paths` out among threads, and times from the first one's start to the last one's end.
fn read_on_threads(root: BorrowedFd, paths: &[CString]) -> Result<(Duration, Tally)> {
    let shares = paths.chunks(paths.len().div_ceil(THREADS));
    let ready = Barrier::new(shares.len());
    let read_share = |share| {
        let mut buffer = vec![1; READ_BLOCK];
        ready.wait();
        let start = Instant::now();
        let tally = read_files(root, share, &mut buffer)?;
        anyhow::Ok((start, Instant::now(), tally))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = shares.map(|share| scope.spawn(move || read_share(share))).collect();
        let mut span: Option<(Instant, Instant)> = None;
        let mut total = Tally::default();
        for thread in threads {
            let (start, end, tally) = thread.join().map_err(|_| anyhow!("a reader panicked"))??;
            let (first, last) = span.unwrap_or((start, end));
            span = Some((first.min(start), last.max(end)));
            total.add(tally);
        }
        let (first, last) = span.context("nothing to read")?;
        Ok((last - first, total))
    })
}

fn look_up_missing(root: BorrowedFd, path: &CStr) -> Result<usize> {
    match fs::statat(root, path, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(0),
        Err(error) => Err(error.into()),
        Ok(_) => bail!("exists, but is in no layer"),
    }
}

fn write_file(
    root: BorrowedFd,
    path: &CStr,
    flags: OFlags,
    block: &[u8],
    count: usize,
) -> Result<usize> {
    let mut file = File::from(open(root, path, flags | OFlags::WRONLY)?);
    for _ in 0..count {
        file.write_all(block)?;
    }
    Ok(block.len() * count)
}
