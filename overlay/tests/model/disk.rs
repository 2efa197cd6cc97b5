//! Real folders: the layers' home, and the same calls made of the kernel.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use plyfs_overlay::{Config, RenameMode, XattrMode};
use rustix::fs::{self as sys, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, XattrFlags};
use rustix::io::Result;
use tempfile::TempDir;

use crate::calls::{Call, Change, File};
use crate::model::{Content, Stat, Tree};

pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn new() -> Self {
        rustix::process::umask(Mode::empty());
        Self(TempDir::new().unwrap())
    }

    /// Over empty folders.
    pub(crate) fn config(&self, lowers: usize) -> Config {
        let folder = |name: &str| {
            let path = self.0.path().join(name);
            create(&path, &Content::Directory, 0o755).unwrap();
            path
        };
        let mut config = Config::default();
        config.lowers = (0..lowers).map(|nth| folder(&format!("lower{nth}"))).collect();
        (config.upper, config.work) = (Some(folder("upper")), Some(folder("work")));
        (config.user_xattr, config.no_sync) = (true, true);
        config
    }
}

impl Drop for Scratch {
    /// A plain user cannot empty a read-only directory.
    fn drop(&mut self) {
        let mut pending = vec![self.0.path().to_owned()];
        while let Some(directory) = pending.pop() {
            sys::chmod(&directory, Mode::RWXU).unwrap();
            let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap());
            pending
                .extend(entries.filter(|it| it.file_type().unwrap().is_dir()).map(|it| it.path()));
        }
    }
}

pub(crate) fn create(path: &Path, content: &Content, mode: u32) -> Result<()> {
    let mode = Mode::from_raw_mode(mode);
    match content {
        Content::File(data) => {
            let file = sys::open(path, OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY, mode)?;
            rustix::io::write(file, data).map(drop)
        }
        Content::Directory => sys::mkdir(path, mode),
        Content::Symlink(target) => sys::symlink(target, path),
        Content::Fifo => sys::mknodat(CWD, path, FileType::Fifo, mode, 0),
    }
}

pub(crate) fn set_time(path: &Path, seconds: i64) -> Result<()> {
    let time = sys::Timespec { tv_sec: seconds, tv_nsec: 0 };
    let times = sys::Timestamps { last_access: time, last_modification: time };
    // The name of a descriptor is a symlink too.
    let flags =
        if path.starts_with("/proc") { AtFlags::empty() } else { AtFlags::SYMLINK_NOFOLLOW };
    sys::utimensat(CWD, path, &times, flags)
}

/// A whiteout reads as a pipe without permissions.
pub(crate) fn tree(root: &Path) -> Tree {
    let (mut tree, mut pending) = (Tree::new(), vec![root.to_owned()]);
    while let Some(directory) = pending.pop() {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            let stat = stat(&path);
            pending.extend(stat.is_dir().then(|| path.clone()));
            tree.insert(path.strip_prefix(root).unwrap().into(), stat);
        }
    }
    tree
}

fn stat(path: &Path) -> Stat {
    let metadata = path.symlink_metadata().unwrap();
    let content = match metadata.file_type() {
        kind if kind.is_dir() => Content::Directory,
        kind if kind.is_symlink() => Content::Symlink(path.read_link().unwrap()),
        kind if kind.is_fifo() || kind.is_char_device() => Content::Fifo,
        _ => Content::File(fs::read(path).unwrap()),
    };
    let (mut keys, mut value) = ([0; 1024], [0; 1024]);
    let length = sys::llistxattr(path, &mut keys).unwrap();
    let keys = str::from_utf8(&keys[..length]).unwrap().split('\0');
    let xattrs = keys.filter(|key| key.starts_with("user.")).map(|key| {
        let length = sys::lgetxattr(path, key, &mut value).unwrap();
        (key.into(), value[..length].into())
    });
    let (mtime, links) = (Some(metadata.mtime()), Some(metadata.nlink() as u32));
    Stat { content, mode: metadata.mode() & 0o7777, xattrs: xattrs.collect(), mtime, links }
}

pub(crate) struct Folder {
    pub(crate) root: PathBuf,
    open: Vec<fs::File>,
}

impl Folder {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root, open: Vec::new() }
    }

    pub(crate) fn run(&mut self, call: &Call) -> Result<()> {
        let at = |path| self.root.join(path);
        match call {
            Call::Create(path, content, mode) => create(&at(path), content, *mode),
            Call::Link(from, to) => sys::link(at(from), at(to)),
            Call::Unlink(path) => sys::unlink(at(path)),
            Call::RemoveDir(path) => sys::rmdir(at(path)),
            Call::Rename(from, to, mode) => {
                let flags = match mode {
                    RenameMode::Replace => RenameFlags::empty(),
                    RenameMode::NoReplace => RenameFlags::NOREPLACE,
                    RenameMode::Exchange => RenameFlags::EXCHANGE,
                };
                sys::renameat_with(CWD, at(from), CWD, at(to), flags)
            }
            Call::Open(path) => {
                self.open.push(fs::File::open(at(path)).unwrap());
                Ok(())
            }
            Call::Change(File::At(path), how) => change(&at(path), how),
            Call::Change(File::Open(nth), how) => {
                change(format!("/proc/self/fd/{}", self.open[*nth].as_raw_fd()).as_ref(), how)
            }
        }
    }
}

fn change(path: &Path, change: &Change) -> Result<()> {
    let open = || sys::open(path, OFlags::WRONLY, Mode::empty());
    match change {
        Change::Write(offset, data) => rustix::io::pwrite(open()?, data, *offset).map(drop),
        Change::Truncate(size) => sys::ftruncate(open()?, *size),
        Change::Chmod(mode) => sys::chmod(path, Mode::from_raw_mode(*mode)),
        Change::SetTime(time) => set_time(path, *time),
        Change::SetXattr(key, value, mode) => {
            let flags = match mode {
                XattrMode::Set => XattrFlags::empty(),
                XattrMode::Create => XattrFlags::CREATE,
                XattrMode::Replace => XattrFlags::REPLACE,
            };
            sys::setxattr(path, *key, value, flags)
        }
        Change::RemoveXattr(key) => sys::removexattr(path, *key),
    }
}
