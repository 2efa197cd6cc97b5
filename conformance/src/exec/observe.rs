//! Steps that only look: at one file, one directory or the whole tree.

use std::collections::HashMap;
use std::fmt::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, Access, AtFlags, CWD, FileType, Mode, OFlags, RawDir, Stat};
use rustix::io;
use rustix::process::fchdir;

use super::args::{Args, Operand};
use super::attributes::describe_xattrs;
use super::failure::{Outcome, errno_name, or_errno};
use super::history::{Identity, Past, join};
use super::{DONE, Executor, data};
use crate::text::{encode, summarize};

pub(super) struct Entry {
    pub(super) name: Vec<u8>,
    pub(super) kind: FileType,
    ino: u64,
}

/// Reads on from the descriptor's position, showing `each` every entry as it arrives.
pub(super) fn read_directory(
    fd: BorrowedFd,
    buffer_size: usize,
    mut each: impl FnMut(&Entry) -> io::Result<()>,
) -> io::Result<Vec<Entry>> {
    let mut buffer = vec![MaybeUninit::uninit(); buffer_size];
    let (mut directory, mut entries) = (RawDir::new(fd, &mut buffer), Vec::new());
    while let Some(entry) = directory.next().transpose()? {
        let entry = Entry {
            name: entry.file_name().to_bytes().into(),
            kind: entry.file_type(),
            ino: entry.ino(),
        };
        each(&entry)?;
        entries.push(entry);
    }
    // The order of a listing is unspecified.
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

pub(super) fn is_dots(name: &[u8]) -> bool {
    name == b"." || name == b".."
}

fn type_name(kind: FileType) -> &'static str {
    match kind {
        FileType::RegularFile => "file",
        FileType::Directory => "dir",
        FileType::Symlink => "symlink",
        FileType::Fifo => "fifo",
        FileType::Socket => "socket",
        FileType::CharacterDevice => "char",
        FileType::BlockDevice => "block",
        FileType::Unknown => "unknown",
    }
}

fn describe_entries(entries: &[Entry]) -> String {
    let describe = |entry: &Entry| format!("{}:{}", encode(&entry.name), type_name(entry.kind));
    let names: Vec<_> = entries.iter().map(describe).collect();
    match names.join(",") {
        short if short.len() < 400 => format!("names={short}"),
        long => format!("count={} names={}", names.len(), summarize(long.as_bytes())),
    }
}

fn link_target(path: &[u8]) -> io::Result<String> {
    Ok(summarize(fs::readlink(path, Vec::new())?.as_bytes()))
}

pub(super) fn readlink(args: &mut Args) -> Outcome {
    Ok(format!("target={}", link_target(&args.path()?)?))
}

pub(super) fn access(args: &mut Args) -> Outcome {
    let path = args.path()?;
    let wanted =
        args.choice(&[("r", Access::READ_OK), ("w", Access::WRITE_OK), ("x", Access::EXEC_OK)])?;
    fs::accessat(CWD, path, wanted, AtFlags::EACCESS)?;
    DONE
}

pub(super) fn statfs() -> Outcome {
    let stats = fs::statvfs(".")?;
    Ok(format!(
        "name_max={} bytes={} inodes={} has_free_bytes={} has_free_inodes={} read_only={}",
        stats.f_namemax,
        stats.f_blocks * stats.f_frsize,
        stats.f_files,
        stats.f_bavail > 0,
        stats.f_ffree > 0,
        stats.f_flag.contains(fs::StatVfsMountFlags::RDONLY),
    ))
}

impl Executor {
    fn stat_of(&self, file: &Operand) -> Outcome<Stat> {
        Ok(match file {
            Operand::Path(path) => fs::lstat(&path[..])?,
            Operand::Descriptor(name) => fs::fstat(self.descriptor(name)?)?,
        })
    }

    fn identity(&self, stat: &Stat) -> Identity {
        let own = stat.st_dev == self.root_identity.0;
        (if own { 0 } else { stat.st_dev }, stat.st_ino)
    }

    /// The facts of a `stat`. `ino` says whether the inode number is the one seen before.
    fn describe(&self, stat: &Stat, ino: &str) -> String {
        let kind = FileType::from_raw_mode(stat.st_mode);
        let mut facts = format!(
            "type={} mode={:o} owner={}:{} nlink={} mtime={}",
            type_name(kind),
            stat.st_mode & 0o7777,
            stat.st_uid,
            stat.st_gid,
            stat.st_nlink,
            self.describe_time(stat.st_mtime, stat.st_mtime_nsec as i64),
        );
        // Mounting may change the root's attributes, for the mounter's own bookkeeping.
        if (stat.st_dev, stat.st_ino) != self.root_identity {
            let ctime = self.describe_time(stat.st_ctime, stat.st_ctime_nsec as i64);
            let _ = write!(facts, " ctime={ctime}");
        }
        let _ = match kind {
            // A directory's size is the backing filesystem's own affair.
            FileType::Directory => Ok(()),
            FileType::CharacterDevice | FileType::BlockDevice => {
                let (major, minor) = (fs::major(stat.st_rdev), fs::minor(stat.st_rdev));
                write!(facts, " rdev={major}:{minor}")
            }
            _ => write!(facts, " size={}", stat.st_size),
        };
        if self.reports_inode_numbers {
            let own = self.identity(stat).0 == 0;
            let dev = if own { "mount" } else { "other" };
            let _ = write!(facts, " dev={dev} ino={ino}");
        }
        facts
    }

    fn circumstances(&self, past: Past) -> String {
        let notes = [
            (past.hard_linked, "hard-linked"),
            (past.above_hard_link, "above-hard-link"),
            (past.in_renamed_directory, "in-renamed-directory"),
            (past.rename_refused, "rename-refused"),
            (past.unlinked, "unlinked"),
            (self.history.any_directory_renamed, "after-directory-rename"),
            (!self.reports_inode_numbers, "read-by-kernel"),
        ];
        let notes = notes.iter().filter(|(holds, _)| *holds);
        notes.map(|(_, note)| *note).collect::<Vec<_>>().join(" ")
    }

    pub(super) fn stat(&mut self, args: &mut Args) -> Outcome {
        let file = args.operand()?;
        let stat = self.stat_of(&file)?;
        let identity = self.identity(&stat);
        let past = self.past_of(&file)?;
        let (ino, past) = (past.see(identity), *past);
        let subject = match file {
            Operand::Path(path) => encode(&path),
            Operand::Descriptor(name) => name.into(),
        };
        let notes = self.circumstances(past);
        self.record(subject, self.describe(&stat, ino), notes);
        DONE
    }

    pub(super) fn atime(&self, args: &mut Args) -> Outcome {
        let stat = self.stat_of(&args.operand()?)?;
        let atime = self.describe_time(stat.st_atime, stat.st_atime_nsec as i64);
        Ok(format!("atime={atime}"))
    }

    /// Whether less than half of a file is stored.
    pub(super) fn sparse(&self, args: &mut Args) -> Outcome {
        let stat = self.stat_of(&args.operand()?)?;
        Ok(format!("sparse={}", stat.st_blocks * 512 < stat.st_size / 2))
    }

    /// `list OPERAND [BUFFER-SIZE]`. A descriptor is read on from where it stands.
    pub(super) fn list(&self, args: &mut Args) -> Outcome {
        let directory = args.operand()?;
        let size = args.optional(Args::number)?.unwrap_or(1 << 15);
        let read = |fd: BorrowedFd| read_directory(fd, size, |_| Ok(()));
        let entries = self.with_file(&directory, OFlags::DIRECTORY, read)?;
        Ok(describe_entries(&entries))
    }

    /// `drain PATH` unlinks each entry as soon as it is listed, a few entries to a call.
    pub(super) fn drain(&mut self, args: &mut Args) -> Outcome {
        let path = args.path()?;
        self.note_removal(&path);
        let entries = self.with_file(&Operand::Path(path), OFlags::DIRECTORY, |fd| {
            read_directory(fd, 512, |entry| {
                if is_dots(&entry.name) {
                    return Ok(());
                }
                fs::unlinkat(fd, &entry.name[..], AtFlags::empty())
            })
        })?;
        Ok(describe_entries(&entries))
    }

    /// Records everything about every file under the root.
    pub(super) fn tree(&mut self) -> Outcome {
        let back = data::open(b".", OFlags::PATH, Mode::empty())?;
        rustix::process::chdir(&self.root)?;
        let walked = self.visit(b".", &[], None, &mut HashMap::new());
        fchdir(back)?;
        walked?;
        DONE
    }

    /// Records `name` in the working directory, and what lies below it. Stepping into each
    /// directory keeps paths short however deep the tree is.
    fn visit(
        &mut self,
        name: &[u8],
        path: &[u8],
        listed: Option<&Entry>,
        first_names: &mut HashMap<Identity, String>,
    ) -> io::Result<()> {
        let subject = format!("/{}", if path.is_empty() { String::new() } else { encode(path) });
        let d_type = listed.map_or("dir", |entry| type_name(entry.kind));
        let stat = match fs::lstat(name) {
            Ok(stat) => stat,
            Err(errno) => {
                let facts = format!("result={} d_type={d_type}", errno_name(errno));
                self.record(subject, facts, String::new());
                return Ok(());
            }
        };
        let identity = self.identity(&stat);
        let past = self.history.inherited(path);
        let (ino, past) = (past.see(identity), *past);
        let mut facts = self.describe(&stat, ino);
        if let Some(entry) = listed.filter(|_| self.reports_inode_numbers) {
            let _ = write!(facts, " d_ino={}", agreement(entry, &stat));
        }
        let first = first_names.entry(identity).or_insert(subject.clone());
        let same_as = if *first == subject { "none" } else { first };
        let xattrs = or_errno(describe_xattrs(name));
        let _ = write!(facts, " d_type={d_type} same_as={same_as} xattrs={xattrs}");

        let mut below = None;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {
                facts += &format!(" content={}", or_errno(data::content(name)))
            }
            FileType::Symlink => facts += &format!(" target={}", or_errno(link_target(name))),
            FileType::Directory => match self.enter_directory(name, path, &mut facts) {
                Ok(entered) => below = Some(entered),
                Err(errno) => facts += &format!(" listing={}", errno_name(errno)),
            },
            _ => {}
        }
        self.record(subject, facts, self.circumstances(past));
        let Some((directory, entries)) = below else {
            return Ok(());
        };
        for entry in entries.iter().filter(|entry| !is_dots(&entry.name)) {
            fchdir(&directory)?;
            let path = join(path, &entry.name);
            self.visit(&entry.name, &path, Some(entry), first_names)?;
        }
        Ok(())
    }

    /// Lists a directory, and adds to `facts` what is to be said of the listing as a whole.
    fn enter_directory(
        &self,
        name: &[u8],
        path: &[u8],
        facts: &mut String,
    ) -> io::Result<(rustix::fd::OwnedFd, Vec<Entry>)> {
        let directory = data::open(name, OFlags::DIRECTORY, Mode::empty())?;
        let mut entries = read_directory(directory.as_fd(), 1 << 13, |_| Ok(()))?;
        fchdir(&directory)?;
        let listed = entries.len();
        entries.dedup_by(|a, b| a.name == b.name);
        let _ = write!(facts, " listed_twice={}", listed - entries.len());
        // The root's parent lies outside the mount.
        let dots: &[_] = &[("dot", "."), ("dotdot", "..")][..if path.is_empty() { 1 } else { 2 }];
        for (field, name) in dots.iter().filter(|_| self.reports_inode_numbers) {
            if let Some(entry) = entries.iter().find(|entry| entry.name == name.as_bytes()) {
                let agreement = agreement(entry, &fs::lstat(*name)?);
                let _ = write!(facts, " {field}_d_ino={agreement}");
            }
        }
        Ok((directory, entries))
    }
}

fn agreement(entry: &Entry, stat: &Stat) -> &'static str {
    if entry.ino == stat.st_ino { "st_ino" } else { "other" }
}
