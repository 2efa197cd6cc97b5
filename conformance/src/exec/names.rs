//! Steps that make, move and remove names.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::args::{Args, Operand};
use super::failure::Outcome;
use super::history::{self, Past};
use super::observe::{is_dots, read_directory};
use super::{DONE, Descriptor, Executor};

pub(super) fn mkdir(args: &mut Args) -> Outcome {
    fs::mkdir(args.path()?, args.mode_or(0o777)?)?;
    DONE
}

/// `mkdirs PATH...` makes each path with its missing parents.
pub(super) fn mkdirs(args: &mut Args) -> Outcome {
    while let Some(path) = args.optional(Args::path)? {
        std::fs::create_dir_all(OsStr::from_bytes(&path)).map_err(errno_of)?;
    }
    DONE
}

fn errno_of(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

pub(super) fn symlink(args: &mut Args) -> Outcome {
    let path = args.path()?;
    fs::symlink(args.path()?, path)?;
    DONE
}

pub(super) fn mknod(args: &mut Args) -> Outcome {
    let path = args.path()?;
    let kind = args.choice(&[
        ("file", FileType::RegularFile),
        ("fifo", FileType::Fifo),
        ("socket", FileType::Socket),
        ("char", FileType::CharacterDevice),
        ("block", FileType::BlockDevice),
    ])?;
    // 60 and 4000 are majors that no driver owns, so opening such a node reaches no device.
    let device = args.flag(&[("small", (60, 7)), ("large", (4000, 300_000))])?;
    let device = fs::makedev(device.0, device.1);
    fs::mknodat(CWD, path, kind, Mode::from_raw_mode(0o666), device)?;
    DONE
}

pub(super) fn whiteout(args: &mut Args) -> Outcome {
    let kind = FileType::CharacterDevice;
    fs::mknodat(CWD, args.path()?, kind, Mode::empty(), 0)?;
    DONE
}

impl Executor {
    /// A path that reaches the operand, even if it is a descriptor of a file without a name.
    pub(super) fn reach(&self, operand: &Operand) -> Outcome<Vec<u8>> {
        Ok(match operand {
            Operand::Path(path) => path.clone(),
            Operand::Descriptor(name) => {
                format!("/proc/self/fd/{}", self.descriptor(name)?.as_raw_fd()).into()
            }
        })
    }

    pub(super) fn past_of(&mut self, operand: &Operand) -> Outcome<&mut Past> {
        Ok(match operand {
            Operand::Path(path) => self.history.inherited(&self.path_from_root(path)),
            Operand::Descriptor(name) => {
                &mut self.descriptors.get_mut(*name).ok_or(Errno::BADF)?.past
            }
        })
    }

    pub(super) fn link(&mut self, args: &mut Args) -> Outcome {
        let (source, name) = (args.operand()?, args.path()?);
        let flags = match source {
            Operand::Path(_) => AtFlags::empty(),
            Operand::Descriptor(_) => AtFlags::SYMLINK_FOLLOW,
        };
        fs::linkat(CWD, self.reach(&source)?, CWD, &name[..], flags)?;
        *self.past_of(&Operand::Path(name))? = *self.past_of(&source)?;
        DONE
    }

    pub(super) fn unlink(&mut self, args: &mut Args, flags: AtFlags) -> Outcome {
        let path = args.path()?;
        fs::unlinkat(CWD, &path[..], flags)?;
        self.note_removal(&path);
        DONE
    }

    pub(super) fn remove_all(&mut self, args: &mut Args) -> Outcome {
        let path = args.path()?;
        self.remove_tree(CWD, &path, &path)
    }

    /// In sorted order, so that what a refusal leaves does not depend on the order of listings.
    fn remove_tree(&mut self, parent: BorrowedFd, name: &[u8], path: &[u8]) -> Outcome {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = fs::openat(parent, name, flags, Mode::empty())?;
        let entries = read_directory(directory.as_fd(), 1 << 13, |_| Ok(()))?;
        for entry in entries.iter().filter(|entry| !is_dots(&entry.name)) {
            let path = [path, b"/", &entry.name].concat();
            if entry.kind == FileType::Directory {
                self.remove_tree(directory.as_fd(), &entry.name, &path)?;
                continue;
            }
            match fs::unlinkat(&directory, &entry.name[..], AtFlags::empty()) {
                // The kernel lists some whiteouts.
                Ok(()) | Err(Errno::NOENT) => self.note_removal(&path),
                Err(errno) => return Err(errno.into()),
            }
        }
        fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?;
        self.note_removal(path);
        DONE
    }

    pub(super) fn rename(&mut self, args: &mut Args) -> Outcome {
        let (old, new) = (args.path()?, args.path()?);
        let flags = args.flag(&[
            ("replace", RenameFlags::empty()),
            ("noreplace", RenameFlags::NOREPLACE),
            ("exchange", RenameFlags::EXCHANGE),
            ("whiteout", RenameFlags::WHITEOUT),
        ])?;
        let (from, to) = (self.path_from_root(&old), self.path_from_root(&new));
        let renamed = fs::renameat_with(CWD, &old[..], CWD, &new[..], flags);
        if renamed == Err(Errno::NOTEMPTY) {
            self.history.note_refused_rename(&from);
        }
        renamed?;

        let exchange = flags == RenameFlags::EXCHANGE;
        // Between two names of one file, nothing moves.
        if !exchange && fs::lstat(&old[..]).is_ok() {
            return DONE;
        }
        self.excuse_from_listings(&from);
        self.excuse_from_listings(&to);
        for Descriptor { path, past, .. } in self.descriptors.values_mut() {
            if let Some(rest) = history::below(&from, path) {
                *path = [&to, rest].concat();
            } else if let Some(rest) = history::below(&to, path) {
                past.unlinked |= !exchange;
                *path = [&from, rest].concat();
            }
        }
        self.history.inherited(&from);
        self.history.inherited(&to);
        let (moved, displaced) = (self.history.take(&from), self.history.take(&to));
        self.history.put(&to, moved);
        self.note_if_directory(&new);
        if exchange {
            self.history.put(&from, displaced);
            self.note_if_directory(&old);
        }
        DONE
    }

    fn open_below(&mut self, path: &[u8]) -> impl Iterator<Item = &mut Past> {
        let descriptors = self.descriptors.values_mut();
        descriptors.filter_map(|open| history::below(path, &open.path).and(Some(&mut open.past)))
    }

    pub(super) fn note_removal(&mut self, removed: &[u8]) {
        let path = self.path_from_root(removed);
        self.history.take(&path);
        self.excuse_from_listings(&path);
        self.open_below(&path).for_each(|past| past.unlinked = true);
    }

    fn note_if_directory(&mut self, renamed: &[u8]) {
        // Not `stat`, which would refresh attributes that a later step should find stale.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        if fs::open(renamed, flags, Mode::empty()).is_ok() {
            let path = self.path_from_root(renamed);
            self.history.note_renamed_directory(&path);
            self.open_below(&path).for_each(|past| past.in_renamed_directory = true);
        }
    }
}
