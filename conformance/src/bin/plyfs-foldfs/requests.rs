//! Each request, passed on to the backing files. Nothing is kept for an open file.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::Result;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::*;
use rustix::fs::{self as host, AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno as Refusal;

use crate::tree::Tree;

/// For attributes. A name is never cached, since it may go by another spelling.
const LONG: Duration = Duration::from_secs(3600);

pub(crate) struct FoldFs(pub(crate) Mutex<Tree>);

/// Answers with `$send` if the body succeeds, or else with its error.
macro_rules! answer {
    ($reply:ident, $body:expr, $value:pat => $send:expr) => {
        match attempt(|| $body) {
            Ok($value) => $send,
            Err(error) => $reply.error(error.into()),
        }
    };
}

fn attempt<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    body()
}

fn attr(of: &Metadata) -> FileAttr {
    let time = |seconds: i64, nanoseconds| {
        let whole = Duration::from_secs(seconds.unsigned_abs());
        let whole = if seconds < 0 { UNIX_EPOCH - whole } else { UNIX_EPOCH + whole };
        whole + Duration::from_nanos(nanoseconds as u64)
    };
    FileAttr {
        ino: INodeNo(of.ino()),
        size: of.size(),
        blocks: of.blocks(),
        atime: time(of.atime(), of.atime_nsec()),
        mtime: time(of.mtime(), of.mtime_nsec()),
        ctime: time(of.ctime(), of.ctime_nsec()),
        crtime: UNIX_EPOCH,
        kind: FileType::from_std(of.file_type()).unwrap_or(FileType::RegularFile),
        perm: (of.mode() & 0o7777) as u16,
        nlink: of.nlink() as u32,
        uid: of.uid(),
        gid: of.gid(),
        rdev: of.rdev() as u32,
        blksize: of.blksize() as u32,
        flags: 0,
    }
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let span = |span: Duration| Timespec {
        tv_sec: span.as_secs() as _,
        tv_nsec: span.subsec_nanos() as _,
    };
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: host::UTIME_OMIT },
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: host::UTIME_NOW },
        Some(TimeOrNow::SpecificTime(time)) => {
            time.duration_since(UNIX_EPOCH).map_or_else(|before| -span(before.duration()), span)
        }
    }
}

fn send_entry(reply: ReplyEntry, found: Result<Metadata>) {
    answer!(reply, found, found => reply.entry_with_ttls(&LONG, &Duration::ZERO, &attr(&found), Generation(0)));
}

fn send_xattr(reply: ReplyXattr, size: u32, read: impl FnOnce(&mut [u8]) -> Result<usize>) {
    // Read in any case: for a capability, the size alone is not that of the value.
    let mut buffer = vec![0; 1 << 16];
    answer!(reply, read(&mut buffer), length => match size {
        0 => reply.size(length as u32),
        _ if length > size as usize => reply.error(Errno::ERANGE),
        _ => reply.data(&buffer[..length]),
    });
}

impl FoldFs {
    fn tree(&self) -> MutexGuard<'_, Tree> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn file(&self, ino: INodeNo, access: OFlags) -> Result<File> {
        Ok(host::open(self.tree().path(ino)?, access | OFlags::NOATIME, Mode::empty())?.into())
    }

    fn add(
        &self,
        (dir, name): (INodeNo, &OsStr),
        owner: Option<Owner>,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Metadata> {
        let path = self.tree().entry(dir, name)?;
        make(&path)?;
        self.tree().note(dir, name, true)?;
        if let Some(owner) = owner.filter(|owner| owner.uid != rustix::process::geteuid().as_raw())
        {
            lchown(&path, Some(owner.uid), Some(owner.gid))?;
        }
        self.tree().look_up(dir, name)
    }

    fn remove(&self, dir: INodeNo, name: &OsStr, flags: AtFlags, reply: ReplyEmpty) {
        let mut tree = self.tree();
        answer!(reply, {
            host::unlinkat(CWD, tree.entry(dir, name)?, flags)?;
            tree.note(dir, name, false)
        }, () => reply.ok());
    }
}

#[rustfmt::skip]
impl Filesystem for FoldFs {
    fn lookup(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        send_entry(reply, self.tree().look_up(dir, name));
    }

    fn forget(&self, _: &Request, ino: INodeNo, count: u64) {
        self.tree().forget(ino, count);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, self.tree().path(ino)?.metadata(), now => reply.attr(&LONG, &attr(&now)));
    }

    fn setattr(
        &self, _: &Request, ino: INodeNo, mode: Option<u32>, uid: Option<u32>, gid: Option<u32>,
        size: Option<u64>, atime: Option<TimeOrNow>, mtime: Option<TimeOrNow>,
        _: Option<SystemTime>, _: Option<FileHandle>, _: Option<SystemTime>, _: Option<SystemTime>,
        _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool, reply: ReplyAttr,
    ) {
        answer!(reply, {
            let path = self.tree().path(ino)?;
            // A request with nothing in it comes from `chown(-1, -1)`.
            let is_empty = (mode, size) == (None, None) && atime.is_none() && mtime.is_none();
            if is_empty || uid.or(gid).is_some() {
                chown(&path, uid, gid)?;
            }
            mode.map_or(Ok(()), |mode| fs::set_permissions(&path, Permissions::from_mode(mode)))?;
            size.map_or(Ok(()), |size| self.file(ino, OFlags::WRONLY)?.set_len(size))?;
            let times = Timestamps { last_access: timespec(atime), last_modification: timespec(mtime) };
            host::utimensat(CWD, &path, &times, AtFlags::empty())?;
            path.metadata()
        }, now => reply.attr(&LONG, &attr(&now)));
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        answer!(reply, Ok(host::readlinkat(self.tree().fd(ino)?, "", [])?), to => reply.data(to.as_bytes()));
    }

    fn mknod(&self, _: &Request, dir: INodeNo, name: &OsStr, mode: u32, _: u32, _: u32, owner: Owner, reply: ReplyEntry) {
        send_entry(reply, self.add((dir, name), Some(owner), |path| match host::FileType::from_raw_mode(mode) {
            kind @ (host::FileType::RegularFile | host::FileType::Fifo) => {
                Ok(host::mknodat(CWD, path, kind, Mode::from_raw_mode(mode), 0)?)
            }
            _ => Err(Refusal::PERM.into()),
        }));
    }

    fn mkdir(&self, _: &Request, dir: INodeNo, name: &OsStr, mode: u32, _: u32, owner: Owner, reply: ReplyEntry) {
        send_entry(reply, self.add((dir, name), Some(owner), |path| Ok(host::mkdir(path, Mode::from_raw_mode(mode))?)));
    }

    fn symlink(&self, _: &Request, dir: INodeNo, name: &OsStr, target: &Path, owner: Owner, reply: ReplyEntry) {
        send_entry(reply, self.add((dir, name), Some(owner), |path| symlink(target, path)));
    }

    fn link(&self, _: &Request, ino: INodeNo, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        send_entry(reply, self.add((dir, name), None, |path| {
            Ok(host::linkat(CWD, self.tree().path(ino)?, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
        }));
    }

    fn unlink(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(dir, name, AtFlags::empty(), reply);
    }

    fn rmdir(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(dir, name, AtFlags::REMOVEDIR, reply);
    }

    fn rename(
        &self, _: &Request, dir: INodeNo, name: &OsStr, new_dir: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let (mut tree, flags) = (self.tree(), host::RenameFlags::from_bits_retain(flags.bits()));
        answer!(reply, {
            if flags.contains(host::RenameFlags::WHITEOUT) {
                return Err(Refusal::INVAL.into());
            }
            host::renameat_with(CWD, tree.entry(dir, name)?, CWD, tree.entry(new_dir, new_name)?, flags)?;
            tree.note(dir, name, flags.contains(host::RenameFlags::EXCHANGE))?;
            tree.note(new_dir, new_name, true)
        }, () => reply.ok());
    }

    fn read(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, size: u32, _: OpenFlags, _: Option<LockOwner>, reply: ReplyData) {
        let mut data = vec![0; size as usize];
        answer!(reply, self.file(ino, OFlags::RDONLY)?.read_at(&mut data, offset), length => reply.data(&data[..length]));
    }

    fn write(
        &self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, data: &[u8], _: WriteFlags,
        _: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        answer!(reply, self.file(ino, OFlags::WRONLY)?.write_at(data, offset), count => reply.written(count as u32));
    }

    fn lseek(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let what = if whence == libc::SEEK_DATA { host::SeekFrom::Data } else { host::SeekFrom::Hole };
        answer!(reply, Ok(host::seek(self.file(ino, OFlags::RDONLY)?, what(offset as u64))?), at => reply.offset(at as i64));
    }

    fn readdir(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        answer!(reply, {
            let mut dir = host::Dir::new(self.file(ino, OFlags::DIRECTORY)?)?;
            dir.seek(offset as i64)?;
            for entry in dir {
                let entry = entry?;
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                let kind = attr(&self.tree().path(ino)?.join(name).symlink_metadata()?).kind;
                if reply.add(INodeNo(entry.ino()), entry.offset() as u64, kind, name) {
                    break;
                }
            }
            Ok(())
        }, () => reply.ok());
    }

    fn statfs(&self, _: &Request, ino: INodeNo, reply: ReplyStatfs) {
        answer!(reply, Ok(host::fstatvfs(self.tree().fd(ino)?)?), s => {
            reply.statfs(s.f_blocks, s.f_bfree, s.f_bavail, s.f_files, s.f_ffree, s.f_bsize as u32, 255, s.f_frsize as u32)
        });
    }

    fn setxattr(&self, _: &Request, ino: INodeNo, key: &OsStr, value: &[u8], flags: i32, _: u32, reply: ReplyEmpty) {
        let flags = XattrFlags::from_bits_retain(flags as u32);
        answer!(reply, Ok(host::setxattr(self.tree().path(ino)?, key, value, flags)?), () => reply.ok());
    }

    fn getxattr(&self, _: &Request, ino: INodeNo, key: &OsStr, size: u32, reply: ReplyXattr) {
        send_xattr(reply, size, |buffer| Ok(host::getxattr(self.tree().path(ino)?, key, buffer)?));
    }

    fn listxattr(&self, _: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        send_xattr(reply, size, |buffer| Ok(host::listxattr(self.tree().path(ino)?, buffer)?));
    }

    fn removexattr(&self, _: &Request, ino: INodeNo, key: &OsStr, reply: ReplyEmpty) {
        answer!(reply, Ok(host::removexattr(self.tree().path(ino)?, key)?), () => reply.ok());
    }
}
