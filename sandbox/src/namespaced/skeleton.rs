//! In a user namespace, the kernel takes no folder that has mounts beneath it as a lower layer.
//! A skeleton stands in for it: a copy of its own entries alone, on a tmpfs. Sockets, pipes and
//! devices are left out.

use std::collections::BTreeSet;
use std::fs::{self, File, FileTimes, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access, llistxattr_query};
use rustix::process::{getegid, geteuid};

use super::plan::may_write;
use super::stage::set_mode;

/// How much of a folder's files is copied. The others are read-only.
const MOST_BYTES: u64 = 16 << 20;

pub(super) struct Skeleton {
    mode: u32,
    entries: Vec<(PathBuf, Entry)>,
}

enum Entry {
    Symlink,
    /// A folder to mount on.
    Folder,
    /// A folder that the user may not enter.
    Closed,
    Copied(Box<Metadata>),
    /// A file to mount on.
    Uncopied,
}

impl Skeleton {
    /// Of a folder that cannot be listed, it has the entries on the way to the paths `known`.
    pub(super) fn of(folder: &Path, known: &[PathBuf]) -> io::Result<Self> {
        let mut skeleton = Self { mode: folder.metadata()?.mode(), entries: Vec::new() };
        let mut bytes_left = if may_write(folder) { MOST_BYTES } else { 0 };
        let paths: BTreeSet<_> = match unless_gone(fs::read_dir(folder))? {
            Some(entries) => entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?,
            None => {
                let ways = known.iter().flat_map(|path| path.ancestors());
                ways.filter(|path| path.parent() == Some(folder)).map(Into::into).collect()
            }
        };
        for path in paths {
            let entry = match unless_gone(path.symlink_metadata())? {
                Some(found) if found.is_symlink() => Entry::Symlink,
                Some(found) if found.is_dir() => {
                    access(&path, Access::EXEC_OK).map_or(Entry::Closed, |()| Entry::Folder)
                }
                Some(found) if !found.is_file() => continue,
                Some(found) if found.len() < bytes_left && is_plain(&path, &found) => {
                    bytes_left -= found.len();
                    Entry::Copied(found.into())
                }
                Some(_) => Entry::Uncopied,
                None => continue,
            };
            skeleton.entries.push((path, entry));
        }
        Ok(skeleton)
    }

    pub(super) fn subfolders(&self) -> impl Iterator<Item = &PathBuf> {
        self.entries.iter().filter(|(_, entry)| matches!(entry, Entry::Folder)).map(|it| &it.0)
    }

    pub(super) fn uncopied_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.entries.iter().filter(|(_, entry)| matches!(entry, Entry::Uncopied)).map(|it| &it.0)
    }

    /// Fills the empty `folder`.
    pub(super) fn write(&self, folder: &Path) -> io::Result<()> {
        for (real, entry) in &self.entries {
            unless_gone(entry.write(real, &folder.join(real.file_name().unwrap_or_default())))?;
        }
        set_mode(folder, self.mode)
    }
}

impl Entry {
    fn write(&self, real: &Path, copy: &Path) -> io::Result<()> {
        match self {
            Self::Symlink => symlink(fs::read_link(real)?, copy),
            Self::Folder => fs::create_dir(copy),
            Self::Closed => fs::create_dir(copy).and_then(|()| set_mode(copy, 0)),
            Self::Uncopied => File::create(copy).map(drop),
            Self::Copied(found) => {
                fs::copy(real, copy)?;
                let times = FileTimes::new().set_accessed(found.accessed()?);
                File::open(copy)?.set_times(times.set_modified(found.modified()?))
            }
        }
    }
}

/// `None` for what was deleted meanwhile, and for a mount that is dead or another user's.
fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    use ErrorKind::{NotConnected, NotFound, PermissionDenied};
    match outcome {
        Err(error) if matches!(error.kind(), NotFound | NotConnected | PermissionDenied) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// Whether a copy would have all that the file has.
fn is_plain(path: &Path, found: &Metadata) -> bool {
    is_own(found) && llistxattr_query(path) == Ok(0)
}

pub(super) fn is_own(found: &Metadata) -> bool {
    (found.uid(), found.gid()) == (geteuid().as_raw(), getegid().as_raw())
}
