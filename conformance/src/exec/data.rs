//! Steps on file contents: descriptors, locks and mappings.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, Advice, FallocateFlags, FlockOperation, Mode, OFlags, SeekFrom};
use rustix::io::{self, Errno};

use super::args::{Args, Operand, choose};
use super::failure::Outcome;
use super::history::Past;
use super::{DONE, Descriptor, Executor};
use crate::sys::{self, Mapping};
use crate::text::summarize;

const OPEN_FLAGS: [(&str, OFlags); 13] = [
    ("r", OFlags::RDONLY),
    ("w", OFlags::WRONLY),
    ("rw", OFlags::RDWR),
    ("append", OFlags::APPEND),
    ("create", OFlags::CREATE),
    ("excl", OFlags::EXCL),
    ("trunc", OFlags::TRUNC),
    ("tmpfile", OFlags::TMPFILE),
    ("directory", OFlags::DIRECTORY),
    ("nofollow", OFlags::NOFOLLOW),
    ("noatime", OFlags::NOATIME),
    ("path", OFlags::PATH),
    ("sync", OFlags::SYNC),
];

/// Opens without ever waiting for the other end of a FIFO.
pub(super) fn open(path: &[u8], flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    fs::open(path, flags | OFlags::NONBLOCK | OFlags::CLOEXEC, mode)
}

fn read_at(fd: BorrowedFd, offset: u64, limit: usize) -> io::Result<Vec<u8>> {
    let (mut bytes, mut block) = (Vec::new(), [0; 1 << 15]);
    while bytes.len() < limit {
        let wanted = block.len().min(limit - bytes.len());
        match io::pread(fd, &mut block[..wanted], offset + bytes.len() as u64)? {
            0 => break,
            count => bytes.extend_from_slice(&block[..count]),
        }
    }
    Ok(bytes)
}

pub(super) fn content(path: &[u8]) -> io::Result<String> {
    let file = open(path, OFlags::RDONLY, Mode::empty())?;
    Ok(summarize(&read_at(file.as_fd(), 0, usize::MAX)?))
}

/// `put` or `append PATH DATA [MODE]`.
pub(super) fn put(args: &mut Args, how: OFlags) -> Outcome {
    let (path, data, mode) = (args.path()?, args.bytes()?, args.mode_or(0o666)?);
    let file = open(&path, OFlags::WRONLY | OFlags::CREATE | how, mode)?;
    Ok(format!("written={}", io::write(file, &data)?))
}

impl Executor {
    /// `open &NAME OPERAND FLAGS [MODE [DATA]]`, where `DATA` is written at once.
    pub(super) fn open(&mut self, args: &mut Args) -> Outcome {
        let (name, operand) = (args.word()?, args.operand()?);
        let mut flags = OFlags::empty();
        for flag in args.word()?.split(',') {
            flags |= choose(flag, &OPEN_FLAGS)?;
        }
        let (mode, data) = (args.mode_or(0o666)?, args.optional(Args::bytes)?);
        let fd = open(&self.reach(&operand)?, flags, mode)?;
        let past = if flags.contains(OFlags::TMPFILE) {
            Past::default()
        } else {
            *self.past_of(&operand)?
        };
        let path = match &operand {
            Operand::Path(path) if !flags.contains(OFlags::TMPFILE) => self.path_from_root(path),
            _ => Vec::new(),
        };
        self.descriptors.insert(name.into(), Descriptor { fd, past, path, listing: None });
        if let Some(data) = data {
            io::write(self.descriptor(name)?, &data)?;
        }
        DONE
    }

    pub(super) fn close(&mut self, args: &mut Args) -> Outcome {
        self.descriptors.remove(args.word()?).ok_or(Errno::BADF)?;
        DONE
    }

    /// Calls `action` on a descriptor, or on a path opened with `flags` for the occasion.
    pub(super) fn with_file<T>(
        &self,
        operand: &Operand,
        flags: OFlags,
        action: impl FnOnce(BorrowedFd) -> io::Result<T>,
    ) -> Outcome<T> {
        Ok(match operand {
            Operand::Path(path) => action(open(path, flags, Mode::empty())?.as_fd())?,
            Operand::Descriptor(name) => action(self.descriptor(name)?)?,
        })
    }

    fn content_at(&self, file: &Operand, offset: u64, limit: usize) -> Outcome {
        let bytes = self.with_file(file, OFlags::RDONLY, |fd| read_at(fd, offset, limit))?;
        Ok(format!("content={}", summarize(&bytes)))
    }

    pub(super) fn cat(&self, args: &mut Args) -> Outcome {
        self.content_at(&args.operand()?, 0, usize::MAX)
    }

    /// Reads as `cp` does: only what `SEEK_DATA` finds, with zeros for the rest. Where the holes are is
    /// the backing filesystem's own affair.
    pub(super) fn cat_data(&self, args: &mut Args) -> Outcome {
        let bytes = self.with_file(&args.operand()?, OFlags::RDONLY, |fd| {
            // What a seek makes of anything but a file depends on the backing filesystem too.
            if !fs::FileType::from_raw_mode(fs::fstat(fd)?.st_mode).is_file() {
                return Err(Errno::INVAL);
            }
            // All seeks come first, since a read may make the kernel send the pages that it holds.
            let (mut stretches, mut end) = (Vec::new(), 0);
            loop {
                let start = match fs::seek(fd, SeekFrom::Data(end)) {
                    Err(Errno::NXIO) => break,
                    start => start?,
                };
                end = fs::seek(fd, SeekFrom::Hole(start))?;
                stretches.push(start..end);
            }
            let mut bytes = Vec::new();
            for stretch in stretches {
                bytes.resize(stretch.start as usize, 0);
                bytes.extend(read_at(fd, stretch.start, (stretch.end - stretch.start) as usize)?);
            }
            bytes.resize(bytes.len().max(fs::fstat(fd)?.st_size as usize), 0);
            Ok(bytes)
        })?;
        Ok(format!("content={}", summarize(&bytes)))
    }

    pub(super) fn read(&self, args: &mut Args) -> Outcome {
        self.content_at(&args.operand()?, args.number()?, args.number()?)
    }

    pub(super) fn write(&self, args: &mut Args) -> Outcome {
        let (file, offset, data) = (args.operand()?, args.number()?, args.bytes()?);
        let written = self.with_file(&file, OFlags::WRONLY, |fd| io::pwrite(fd, &data, offset))?;
        Ok(format!("written={written}"))
    }

    pub(super) fn truncate(&self, args: &mut Args) -> Outcome {
        let (file, size) = (args.operand()?, args.number()?);
        match file {
            Operand::Path(path) => sys::truncate(&path, size)?,
            Operand::Descriptor(name) => fs::ftruncate(self.descriptor(name)?, size)?,
        }
        DONE
    }

    pub(super) fn fallocate(&self, args: &mut Args) -> Outcome {
        let (file, offset, length) = (args.operand()?, args.number()?, args.number()?);
        let keep_size = FallocateFlags::KEEP_SIZE;
        let how = args.flag(&[
            ("extend", FallocateFlags::empty()),
            ("keep-size", keep_size),
            ("punch", FallocateFlags::PUNCH_HOLE | keep_size),
            ("zero", FallocateFlags::ZERO_RANGE),
        ])?;
        let allocate = |fd: BorrowedFd| fs::fallocate(fd, how, offset, length);
        self.with_file(&file, OFlags::WRONLY, allocate)?;
        DONE
    }

    pub(super) fn seek(&self, args: &mut Args) -> Outcome {
        let (file, from) = (args.operand()?, args.number()?);
        let to = args.choice(&[
            ("data", SeekFrom::Data(from)),
            ("hole", SeekFrom::Hole(from)),
            ("start", SeekFrom::Start(from)),
            ("end", SeekFrom::End(from as i64)),
        ])?;
        let offset = self.with_file(&file, OFlags::RDONLY, |fd| fs::seek(fd, to))?;
        Ok(format!("offset={offset}"))
    }

    /// `copy-range &FROM OFFSET &TO OFFSET LENGTH`, carrying on after a short copy.
    pub(super) fn copy_range(&self, args: &mut Args) -> Outcome {
        let (source, mut from) = (self.descriptor(args.word()?)?, args.number()?);
        let (sink, mut to) = (self.descriptor(args.word()?)?, args.number()?);
        let (length, mut copied): (usize, _) = (args.number()?, 0);
        while copied < length {
            let rest = length - copied;
            match fs::copy_file_range(source, Some(&mut from), sink, Some(&mut to), rest)? {
                0 => break,
                count => copied += count,
            }
        }
        Ok(format!("copied={copied}"))
    }

    pub(super) fn fsync(&self, args: &mut Args) -> Outcome {
        self.with_file(&args.operand()?, OFlags::RDONLY, |fd| fs::fsync(fd))?;
        DONE
    }

    /// Drops a file's pages from the cache, so that the next read has to ask the filesystem.
    pub(super) fn evict(&self, args: &mut Args) -> Outcome {
        self.with_file(&args.operand()?, OFlags::RDONLY, |fd| {
            fs::fdatasync(fd)?;
            fs::fadvise(fd, 0, None, Advice::DontNeed)
        })?;
        DONE
    }

    pub(super) fn flock(&self, args: &mut Args) -> Outcome {
        let fd = self.descriptor(args.word()?)?;
        let operation = args.choice(&[
            ("shared", FlockOperation::NonBlockingLockShared),
            ("exclusive", FlockOperation::NonBlockingLockExclusive),
            ("none", FlockOperation::NonBlockingUnlock),
        ])?;
        fs::flock(fd, operation)?;
        DONE
    }

    /// `lock &NAME KIND START LENGTH [OWNER]`. The two owners conflict even within one process.
    pub(super) fn lock(&self, args: &mut Args) -> Outcome {
        let fd = self.descriptor(args.word()?)?;
        let kind = args.choice(&[
            ("shared", libc::F_RDLCK),
            ("exclusive", libc::F_WRLCK),
            ("none", libc::F_UNLCK),
        ])?;
        let range = [args.number()?, args.number()?];
        let command = args.flag(&[("file", libc::F_OFD_SETLK), ("process", libc::F_SETLK)])?;
        sys::lock_range(fd, command, kind, range)?;
        DONE
    }

    /// `map NAME &DESCRIPTOR LENGTH HOW`.
    pub(super) fn map(&mut self, args: &mut Args) -> Outcome {
        let (name, fd) = (args.word()?, self.descriptor(args.word()?)?);
        let length = args.number()?;
        let (shared, write) = args.choice(&[
            ("shared-r", (true, false)),
            ("shared-rw", (true, true)),
            ("private-r", (false, false)),
            ("private-rw", (false, true)),
        ])?;
        let mapping = Mapping::new(fd, length, shared, write)?;
        self.mappings.insert(name.into(), mapping);
        DONE
    }

    fn mapping(&self, args: &mut Args) -> Outcome<&Mapping> {
        Ok(self.mappings.get(args.word()?).ok_or(Errno::BADF)?)
    }

    pub(super) fn peek(&self, args: &mut Args) -> Outcome {
        let bytes = self.mapping(args)?.peek(args.number()?, args.number()?)?;
        Ok(format!("content={}", summarize(&bytes)))
    }

    /// `poke NAME OFFSET DATA [&FILE]` leaves out what lies past the end of `FILE`.
    pub(super) fn poke(&self, args: &mut Args) -> Outcome {
        let (mapping, offset, mut data) = (self.mapping(args)?, args.number()?, args.bytes()?);
        if let Some(file) = args.words.next() {
            let size = fs::fstat(self.descriptor(file)?)?.st_size as usize;
            data.truncate(size.saturating_sub(offset));
        }
        mapping.poke(offset, &data)?;
        DONE
    }

    pub(super) fn msync(&self, args: &mut Args) -> Outcome {
        self.mapping(args)?.sync()?;
        DONE
    }

    pub(super) fn unmap(&mut self, args: &mut Args) -> Outcome {
        self.mappings.remove(args.word()?).ok_or(Errno::BADF)?;
        DONE
    }

    /// `map-write &NAME OFFSET DATA` stores through a passing mapping, inside the file only:
    /// what becomes of bytes past the end is unspecified.
    pub(super) fn map_write(&self, args: &mut Args) -> Outcome {
        let fd = self.descriptor(args.word()?)?;
        let (offset, data): (usize, _) = (args.number()?, args.bytes()?);
        let mapping = Mapping::new(fd, fs::fstat(fd)?.st_size as usize, true, true)?;
        mapping.poke(offset, &data)?;
        mapping.sync()?;
        DONE
    }
}
