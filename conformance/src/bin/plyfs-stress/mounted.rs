//! The races' operations as system calls.

use std::fs::File;
use std::os::fd::AsRawFd;

use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags, Timespec, Timestamps};
use rustix::io::{self, Errno, Result};

use crate::race::{At, Tree};

pub(crate) struct Mounted;

fn open((dir, name): At<'_, Mounted>, flags: OFlags) -> Result<File> {
    fs::openat(dir, name, flags, Mode::RWXU).map(File::from)
}

impl Tree for Mounted {
    type Open = File;

    fn open_dir(&self, at: At<'_, Self>) -> Result<File> {
        open(at, OFlags::DIRECTORY)
    }

    fn open_file(&self, at: At<'_, Self>, writable: bool) -> Result<File> {
        let file = open(at, if writable { OFlags::RDWR } else { OFlags::RDONLY })?;
        match fs::FileType::from_raw_mode(fs::fstat(&file)?.st_mode) {
            fs::FileType::Directory => Err(Errno::ISDIR),
            _ => Ok(file),
        }
    }

    fn create_file(&self, at: At<'_, Self>) -> Result<File> {
        open(at, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)
    }

    fn create_dir(&self, (dir, name): At<'_, Self>) -> Result<()> {
        fs::mkdirat(dir, name, Mode::RWXU)
    }

    fn link(&self, file: &File, (dir, name): At<'_, Self>) -> Result<()> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        fs::linkat(fs::CWD, path, dir, name, AtFlags::SYMLINK_FOLLOW)
    }

    fn remove(&self, (dir, name): At<'_, Self>, is_dir: bool) -> Result<()> {
        fs::unlinkat(dir, name, if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() })
    }

    fn rename(&self, from: At<'_, Self>, to: At<'_, Self>, flags: RenameFlags) -> Result<()> {
        match fs::renameat_with(from.0, from.1, to.0, to.1, flags) {
            // An overlay may refuse to move a lower directory, which changes no count of names.
            Err(Errno::XDEV) => Ok(()),
            other => other,
        }
    }

    fn list(&self, dir: &File) -> Result<Vec<String>> {
        let names = fs::Dir::read_from(dir)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        names.filter(|name| !matches!(name.as_deref(), Ok("." | ".."))).collect()
    }

    fn read(&self, file: &File, buffer: &mut [u8]) -> Result<usize> {
        io::pread(file, buffer, 0)
    }

    fn write(&self, file: &File, offset: u64, data: &[u8]) -> Result<usize> {
        io::pwrite(file, data, offset)
    }

    fn touch(&self, file: &File) -> Result<()> {
        let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
        fs::futimens(file, &Timestamps { last_access: now, last_modification: now })
    }
}
