//! Looks at layers directly, beneath any overlay.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat, Timespec, Timestamps};
use rustix::io::Result;

/// Shown a file's directory, name, path from the layer's root, and attributes.
type Visitor<'a> = dyn FnMut(BorrowedFd, &[u8], &[u8], &Stat) -> Result<()> + 'a;

fn walk(layer: &Path, visit: &mut Visitor) -> Result<()> {
    let root = fs::open(layer, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    descend(root.as_fd(), b".", &[], visit)
}

/// Visits in sorted order, and a directory after its entries.
fn descend(parent: BorrowedFd, name: &[u8], path: &[u8], visit: &mut Visitor) -> Result<()> {
    let stat = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
    if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = fs::openat(parent, name, flags, Mode::empty())?;
        let mut names = Dir::read_from(&directory)?
            .map(|entry| Ok(entry?.file_name().to_bytes().to_vec()))
            .collect::<Result<Vec<_>>>()?;
        names.retain(|name| name != b"." && name != b"..");
        names.sort();
        for name in names {
            let separator: &[u8] = if path.is_empty() { b"" } else { b"/" };
            let path = [path, separator, &name].concat();
            descend(directory.as_fd(), &name, &path, visit)?;
        }
    }
    visit(parent, name, path, &stat)
}

/// Gives each file whose times the script did not set old times of its own, counting on from
/// `serial`, so that a transcript shows whose times a merged file has. Returns the paths of the
/// files with several names.
pub(super) fn age(layer: &Path, serial: &mut i64) -> Result<Vec<Vec<u8>>> {
    const YEAR_2001: i64 = 1_000_000_000;
    let mut hard_linked = Vec::new();
    walk(layer, &mut |parent, name, path, stat| {
        if stat.st_nlink > 1 && FileType::from_raw_mode(stat.st_mode) != FileType::Directory {
            hard_linked.push(path.to_vec());
        }
        if stat.st_mtime.abs_diff(stat.st_ctime) > 3600 {
            return Ok(());
        }
        *serial += 1;
        let at = |tv_nsec| Timespec { tv_sec: YEAR_2001 + *serial, tv_nsec };
        let times = Timestamps { last_access: at(111_111_111), last_modification: at(123_456_789) };
        fs::utimensat(parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)
    })?;
    Ok(hard_linked)
}

/// Each file's inode number and change time, one of which moves with any change to a layer.
#[derive(PartialEq)]
pub(super) struct Fingerprint(BTreeMap<Vec<u8>, (u64, i64, i64)>);

impl Fingerprint {
    pub(super) fn of(layer: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        walk(layer, &mut |_, _, path, stat| {
            let state = (stat.st_ino, stat.st_ctime, stat.st_ctime_nsec as i64);
            files.insert(path.to_vec(), state);
            Ok(())
        })?;
        Ok(Self(files))
    }

    /// A path at which the two differ.
    pub(super) fn changed_path<'a>(&'a self, later: &'a Self) -> Option<&'a Vec<u8>> {
        let mut paths = self.0.keys().chain(later.0.keys());
        paths.rfind(|path| self.0.get(*path) != later.0.get(*path))
    }
}
