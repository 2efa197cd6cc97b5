//! The system calls that the loads are made of, and the stopwatch around them.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;

use crate::sys;

pub(crate) const KIB: usize = 1024;
pub(crate) const MIB: usize = 1024 * KIB;
/// What `cat` reads at a time.
pub(crate) const READ_BLOCK: usize = 128 * KIB;
pub(crate) const CREATE: OFlags = OFlags::CREATE.union(OFlags::EXCL);
/// What glibc's `readdir` reads at a time.
const DIRECTORY_BLOCK: usize = 32 * KIB;
const THREADS: usize = 4;

/// What a pass did: cheap enough to count while timed, and the same on every correct filesystem.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    pub(crate) items: usize,
    pub(crate) bytes: usize,
    /// Of what a program printed.
    pub(crate) digest: u64,
}

impl Tally {
    pub(crate) fn add(&mut self, other: Self) {
        self.items += other.items;
        self.bytes += other.bytes;
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Pass {
    pub(crate) elapsed: Duration,
    /// Of this process and the programs that it waited for.
    pub(crate) cpu: Duration,
    pub(crate) tally: Tally,
}

impl Pass {
    pub(crate) fn of(work: impl FnOnce() -> Result<Tally>) -> Result<Self> {
        Self::self_timed(|| {
            let start = Instant::now();
            let tally = work()?;
            Ok((start.elapsed(), tally))
        })
    }

    /// For work that knows better when it really began and ended.
    pub(crate) fn self_timed(work: impl FnOnce() -> Result<(Duration, Tally)>) -> Result<Self> {
        let before = sys::caller_cpu_time()?;
        let (elapsed, tally) = work()?;
        Ok(Self { elapsed, cpu: sys::caller_cpu_time()? - before, tally })
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.elapsed += other.elapsed;
        self.cpu += other.cpu;
        self.tally.add(other.tally);
    }
}

/// `STEM-0`, `STEM-1` and so on.
pub(crate) fn numbered(stem: &str, count: usize) -> Result<Vec<CString>> {
    (0..count).map(|index| Ok(CString::new(format!("{stem}-{index}"))?)).collect()
}

pub(crate) fn rename_files(root: BorrowedFd, paths: &[CString], to: &[CString]) -> Result<Tally> {
    let mut targets = to.iter();
    each(paths, |path| {
        fs::renameat(root, path, root, targets.next().context("no new name")?)?;
        Ok(0)
    })
}

pub(crate) fn delete_files(root: BorrowedFd, paths: &[CString]) -> Result<Tally> {
    each(paths, |path| Ok(fs::unlinkat(root, path, AtFlags::empty()).map(|()| 0)?))
}

/// Applies `action`, which returns the bytes that it moved, to every path.
pub(crate) fn each(
    paths: &[CString],
    mut action: impl FnMut(&CStr) -> Result<usize>,
) -> Result<Tally> {
    let mut bytes = 0;
    for path in paths {
        bytes += action(path).with_context(|| format!("{path:?}"))?;
    }
    Ok(Tally { items: paths.len(), bytes, digest: 0 })
}

pub(crate) fn open(dir: BorrowedFd, path: &CStr, flags: OFlags) -> Result<OwnedFd> {
    Ok(fs::openat(dir, path, flags | OFlags::CLOEXEC, Mode::from(0o644))?)
}

pub(crate) fn list(parent: BorrowedFd, name: &CStr) -> Result<Tally> {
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

pub(crate) fn read_files(root: BorrowedFd, paths: &[CString], buffer: &mut [u8]) -> Result<Tally> {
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
pub(crate) fn read_on_threads(root: BorrowedFd, paths: &[CString]) -> Result<(Duration, Tally)> {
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

pub(crate) fn look_up_missing(root: BorrowedFd, path: &CStr) -> Result<usize> {
    match fs::statat(root, path, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(0),
        Err(error) => Err(error.into()),
        Ok(_) => bail!("exists, but is in no layer"),
    }
}

pub(crate) fn write_file(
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
