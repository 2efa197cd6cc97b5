//! Changes through a portable handle.

use std::ffi::OsStr;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Timestamps, Uid};
use rustix::io::{Errno, Result};

use super::places::{Directory, Known, begin_move};
use super::{Handle, sys};
use crate::files::{Access, At, Rename};
use crate::{Device, FileKind, Metadata};

impl Handle {
    /// Creates an entry of this directory and opens it, a regular file for writing.
    pub fn make(
        &self,
        name: &OsStr,
        kind: FileKind,
        permissions: u32,
        rdev: Device,
        target: &OsStr,
    ) -> Result<Self> {
        let (dir, mode) = (self.directory()?, Mode::from_raw_mode(permissions as _));
        let (stored, fd) = (dir.slot(name)?.0, dir.fd.as_fd());
        match kind {
            FileKind::File => {
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
                let file = Self::opened(fs::openat(fd, &stored, flags, mode)?, Access::Write)?;
                file.known.gain(&dir, &stored);
                dir.note_name(&stored, true);
                return Ok(file);
            }
            FileKind::Directory => fs::mkdirat(fd, &stored, mode)?,
            FileKind::Symlink => fs::symlinkat(target, fd, &stored)?,
            _ => sys::make_special(fd, &stored, kind, permissions, rdev)?,
        }
        dir.note_name(&stored, true);
        if kind == FileKind::Directory {
            self.open_dir(name)
        } else {
            self.open(name, Access::Inspect)
        }
    }

    /// Creates a file that shares this one's blocks, and has its mode and extended attributes.
    pub fn clone_to(&self, (to, name): At<'_>) -> Result<()> {
        let to = to.directory()?;
        let stored = to.slot(name)?.0;
        sys::clone_file(self.as_fd(), to.fd.as_fd(), &stored)?;
        to.note_name(&stored, true);
        Ok(())
    }

    /// Gives this file one more name.
    pub fn link(&self, (to, name): At<'_>) -> Result<()> {
        let to = to.directory()?;
        let stored = to.slot(name)?.0;
        self.known.by_name(|dir, name| fs::linkat(dir, name, &to.fd, &stored, AtFlags::empty()))?;
        self.known.gain(&to, &stored);
        to.note_name(&stored, true);
        Ok(())
    }

    /// Gives an entry of this directory one more name.
    pub fn link_entry(&self, name: &OsStr, to: At<'_>) -> Result<()> {
        self.open(name, Access::Inspect)?.link(to)
    }

    pub fn rename(&self, name: &OsStr, (to, new_name): At<'_>, how: Rename) -> Result<()> {
        let (from, to) = (self.directory()?, to.directory()?);
        let ((old, source), (new, target)) =
            (from.find(name)?.ok_or(Errno::NOENT)?, to.slot(new_name)?);
        let _moving = begin_move();
        fs::renameat_with(&from.fd, &old, &to.fd, &new, how.flags())?;
        match target {
            Some(target) if target.ino == source.ino => return Ok(()),
            Some(target) if how == Rename::Exchange => moved(&target, (&to, &new), (&from, &old)),
            Some(target) => removed(&target, &to, &new),
            None => {}
        }
        moved(&source, (&from, &old), (&to, &new));
        from.note_name(&old, how == Rename::Exchange);
        to.note_name(&new, true);
        Ok(())
    }

    /// No call does that in one step.
    pub fn rename_leaving_whiteout(&self, _: &OsStr, _: At<'_>) -> Result<()> {
        Err(Errno::NOTSUP)
    }

    /// Fails with `EISDIR` for a directory.
    pub fn unlink(&self, name: &OsStr) -> Result<()> {
        self.remove(name, AtFlags::empty())
    }

    pub fn remove_dir(&self, name: &OsStr) -> Result<()> {
        self.remove(name, AtFlags::REMOVEDIR)
    }

    fn remove(&self, name: &OsStr, flags: AtFlags) -> Result<()> {
        let dir = self.directory()?;
        let (stored, metadata) = dir.find(name)?.ok_or(Errno::NOENT)?;
        if metadata.is_dir() && flags.is_empty() {
            return Err(Errno::ISDIR);
        }
        let _moving = begin_move();
        fs::unlinkat(&dir.fd, &stored, flags)?;
        removed(&metadata, &dir, &stored);
        Ok(())
    }

    pub fn set_permissions(&self, permissions: u32) -> Result<()> {
        let mode = Mode::from_raw_mode(permissions as _);
        match &self.fd {
            Some(fd) => fs::fchmod(fd, mode),
            None if self.known.kind == FileKind::Symlink => Err(Errno::NOTSUP),
            None => {
                self.known.by_name(|dir, name| fs::chmodat(dir, name, mode, sys::CHMOD_NOFOLLOW))
            }
        }
    }

    pub fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        let (uid, gid) = (uid.map(Uid::from_raw_unchecked), gid.map(Gid::from_raw_unchecked));
        match &self.fd {
            Some(fd) => fs::fchown(fd, uid, gid),
            None => self
                .known
                .by_name(|dir, name| fs::chownat(dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)),
        }
    }

    pub fn set_times(&self, times: &Timestamps) -> Result<()> {
        match &self.fd {
            Some(fd) => fs::futimens(fd, times),
            None => self
                .known
                .by_name(|dir, name| fs::utimensat(dir, name, times, AtFlags::SYMLINK_NOFOLLOW)),
        }
    }

    /// Waits until the file is on the disk.
    pub fn sync(&self, _data_only: bool) -> Result<()> {
        sys::sync(self.as_fd())
    }

    /// Gets the file to the disk before all that is written later, without emptying the drive's cache.
    pub fn order(&self) -> Result<()> {
        sys::order(self.as_fd())
    }

    /// Waits until the drive has the file, if only in its cache.
    pub fn write_out(&self) -> Result<()> {
        sys::write_out(self.as_fd())
    }
}

fn moved(file: &Metadata, from: (&Directory, &OsStr), to: (&Directory, &OsStr)) {
    if let Some(known) = Known::if_held(file) {
        known.lose(from.0, from.1);
        known.gain(to.0, to.1);
    }
}

fn removed(file: &Metadata, dir: &Directory, stored: &OsStr) {
    Known::if_held(file).inspect(|known| known.lose(dir, stored));
    if !file.is_hard_linked() {
        Known::retire(file);
    }
    dir.note_name(stored, false);
}
