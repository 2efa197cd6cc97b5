//! The file of records. It is only appended to, and a record that a crash cut short is skipped.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plyfs_host::{Access, Handle};
use plyfs_layer_index::{FileKind, Namespace, Result, Timestamp};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;

use super::binding::{Binding, VERSION, require_version};
use super::stamp::{Base, Stamp};
use crate::upper::write_all;
use crate::work::{Shape, make};

pub(crate) const FILE: &str = "bases";
const MAGIC: &str = "plyfs bases ";

/// Paths are relative to the root, which has the empty one.
#[derive(Clone, Copy)]
pub(crate) enum Record<'a> {
    /// The engine began to show the lowers, and stamps what it takes.
    Served(Timestamp),
    /// The kernel began to show them. What it takes has no stamp until `Settled`.
    Begun(Timestamp),
    Settled,
    /// An apply is about to change the folder, or has undone that.
    Applying(bool),
    Took(&'a Path, Base),
    /// An upper directory that was not copied up, as it was made.
    Made(&'a Path, Stamp),
    Forgot(&'a Path),
}

/// What the records come to.
#[derive(Default)]
pub(crate) struct Records {
    pub(crate) bases: HashMap<PathBuf, Base>,
    pub(crate) made: HashMap<PathBuf, Stamp>,
    /// When a view first showed the lowers.
    pub(crate) started: Option<Timestamp>,
    /// When the first view began whose entries still lack their stamps.
    pub(crate) unsettled: Option<Timestamp>,
    pub(crate) is_applying: bool,
}

pub(crate) struct Log(Handle);

impl Log {
    /// Opens the records of the upper layer at `root`. If it has none, they begin here, and
    /// `binding` counts unless it has one.
    pub(crate) fn open(
        (root, work): (&Handle, &Handle),
        binding: &Binding,
        namespace: Namespace,
    ) -> Result<Self> {
        let Some(bound) = Binding::read(root)? else {
            return Self::restart((root, work), binding, namespace);
        };
        match open_bound(work, &bound, Access::Write)? {
            Some(file) => Self::appending(file),
            None => Self::create(work, &bound),
        }
    }

    /// Drops all records.
    pub(crate) fn restart(
        (root, work): (&Handle, &Handle),
        binding: &Binding,
        namespace: Namespace,
    ) -> Result<Self> {
        discard(work)?;
        binding.write(root, namespace)?;
        Self::create(work, binding)
    }

    fn create(work: &Handle, binding: &Binding) -> Result<Self> {
        discard(work)?;
        let log =
            Self::appending(make((work, FILE.as_ref()), Shape::plain(FileKind::File), 0o600)?)?;
        write_all(&log.0, header(binding).as_bytes())?;
        Ok(log)
    }

    fn appending(file: Handle) -> Result<Self> {
        fcntl_setfl(&file, OFlags::APPEND)?;
        Ok(Self(file))
    }

    pub(crate) fn add<'a>(&self, records: impl IntoIterator<Item = Record<'a>>) -> Result<()> {
        let mut bytes = Vec::with_capacity(256);
        records.into_iter().try_for_each(|record| record.encode(&mut bytes))?;
        write_all(&self.0, &bytes)
    }

    pub(crate) fn file(&self) -> &Handle {
        &self.0
    }
}

fn discard(work: &Handle) -> Result<()> {
    match work.unlink(FILE.as_ref()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

fn header(binding: &Binding) -> String {
    format!("{MAGIC}{VERSION} {:016x}", binding.id)
}

/// `None` if there is no file, or it is another upper layer's.
fn open_bound(work: &Handle, binding: &Binding, access: Access) -> Result<Option<Handle>> {
    if !work.metadata_of(FILE.as_ref())?.is_some_and(|found| found.kind == FileKind::File) {
        return Ok(None);
    }
    let (file, mut start) = (work.open(FILE.as_ref(), access)?, [0; 64]);
    let length = file.read_at(&mut start, 0)?;
    if let Some(rest) = start[..length].strip_prefix(MAGIC.as_bytes())
        && let Some(end) = rest.iter().position(|&byte| byte == b' ')
    {
        require_version(&rest[..end])?;
    }
    Ok(start.starts_with(header(binding).as_bytes()).then_some(file))
}

impl Records {
    pub(crate) fn read(root: &Handle, work: &Handle) -> Result<Self> {
        let mut records = Self::default();
        let Some(binding) = Binding::read(root)? else { return Ok(records) };
        let Some(file) = open_bound(work, &binding, Access::Read)? else { return Ok(records) };
        let (mut rest, mut chunk, mut offset) = (Vec::new(), vec![0; 1 << 16], 0);
        loop {
            let length = file.read_at(&mut chunk, offset)?;
            offset += length as u64;
            rest.extend(&chunk[..length]);
            // The last record may go on in the next chunk.
            let whole = match length {
                0 => rest.len(),
                _ => rest.iter().rposition(|&byte| byte == 0).unwrap_or(0),
            };
            let found = rest[..whole].split(|&byte| byte == 0).filter_map(Record::decode);
            found.for_each(|record| records.take(record));
            rest.drain(..whole);
            if length == 0 {
                return Ok(records);
            }
        }
    }

    fn take(&mut self, record: Record<'_>) {
        match record {
            Record::Served(time) => _ = self.started.get_or_insert(time),
            Record::Begun(time) => {
                self.started.get_or_insert(time);
                self.unsettled.get_or_insert(time);
            }
            Record::Settled => self.unsettled = None,
            Record::Applying(is_applying) => self.is_applying = is_applying,
            Record::Took(path, base) => {
                self.made.remove(path);
                self.bases.insert(path.into(), base);
            }
            Record::Made(path, stamp) => _ = self.made.insert(path.into(), stamp),
            Record::Forgot(path) => {
                self.made.remove(path);
                self.bases.remove(path);
            }
        }
    }

    /// Adds the records of a layer that lies above. A name that was free in its view may only have
    /// been deleted in ours, and its root only carries on ours.
    pub(crate) fn add_later(&mut self, mut later: Self) {
        let is_root = |path: &Path| path.as_os_str().is_empty();
        later.bases.retain(|path, base| {
            !(self.bases.contains_key(path) && (*base == Base::Absent || is_root(path)))
        });
        later.made.retain(|path, _| later.bases.contains_key(path));
        self.overrule(later);
    }

    /// Takes `other`'s word wherever it has one.
    pub(crate) fn overrule(&mut self, other: Self) {
        self.made.retain(|path, _| !other.bases.contains_key(path));
        self.bases.extend(other.bases);
        self.made.extend(other.made);
        self.started = self.started.into_iter().chain(other.started).min();
    }

    /// Those of one path.
    pub(crate) fn only(&self, path: &Path) -> Self {
        let mut only = Self::default();
        self.about(path, path).into_iter().for_each(|record| only.take(record));
        only
    }

    /// The records that say of `path` what these do, under the name `to`.
    pub(crate) fn about<'a>(&self, path: &Path, to: &'a Path) -> Vec<Record<'a>> {
        let base = self.bases.get(path).map_or(Record::Forgot(to), |it| Record::Took(to, *it));
        [base].into_iter().chain(self.made.get(path).map(|it| Record::Made(to, *it))).collect()
    }
}

impl<'a> Record<'a> {
    fn encode(self, bytes: &mut Vec<u8>) -> std::io::Result<()> {
        let time = |time: Timestamp| [time.seconds as u64, time.nanoseconds.into()];
        let fields = |stamp: Stamp| {
            let small = [stamp.mode, stamp.nlink, stamp.uid, stamp.gid].map(u64::from);
            let large = [stamp.ino, stamp.size, stamp.xattrs];
            [&small[..], &large, &time(stamp.mtime), &time(stamp.ctime)].concat()
        };
        let root = Path::new("");
        let (tag, numbers, path) = match self {
            Self::Served(since) => ('V', time(since).into(), root),
            Self::Begun(since) => ('B', time(since).into(), root),
            Self::Settled => ('S', Vec::new(), root),
            Self::Applying(is_applying) => ('P', vec![is_applying.into()], root),
            Self::Took(path, Base::Absent) => ('A', Vec::new(), path),
            Self::Took(path, Base::Was(stamp)) => ('W', fields(stamp), path),
            Self::Took(path, Base::Overtaken) => ('O', Vec::new(), path),
            Self::Made(path, stamp) => ('M', fields(stamp), path),
            Self::Forgot(path) => ('F', Vec::new(), path),
        };
        let path = path.as_os_str().as_bytes();
        write!(bytes, "\0{tag}")?;
        numbers.iter().try_for_each(|number| write!(bytes, "{number:x} "))?;
        write!(bytes, "{:x}:", path.len())?;
        bytes.write_all(path)
    }

    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (tag, rest) = bytes.split_first()?;
        let (head, path) = rest.split_at(rest.iter().position(|&byte| byte == b':')?);
        let numbers =
            str::from_utf8(head).ok()?.split(' ').map(|it| u64::from_str_radix(it, 16).ok());
        let mut numbers = numbers.collect::<Option<Vec<_>>>()?;
        numbers.pop().filter(|&length| length == path.len() as u64 - 1)?;
        let path = Path::new(OsStr::from_bytes(&path[1..]));
        let time = |seconds, nanoseconds| Timestamp {
            seconds: seconds as i64,
            nanoseconds: nanoseconds as u32,
        };
        Some(match (tag, &numbers[..]) {
            (b'V', &[seconds, rest]) => Self::Served(time(seconds, rest)),
            (b'B', &[seconds, rest]) => Self::Begun(time(seconds, rest)),
            (b'S', []) => Self::Settled,
            (b'P', &[flag]) => Self::Applying(flag != 0),
            (b'A', []) => Self::Took(path, Base::Absent),
            (b'O', []) => Self::Took(path, Base::Overtaken),
            (b'F', []) => Self::Forgot(path),
            (b'W' | b'M', &[mode, nlink, uid, gid, ino, size, xattrs, m, m_rest, c, c_rest]) => {
                let [mode, nlink, uid, gid] = [mode, nlink, uid, gid].map(|it| it as u32);
                let (mtime, ctime) = (time(m, m_rest), time(c, c_rest));
                let stamp = Stamp { ino, mode, nlink, uid, gid, size, mtime, ctime, xattrs };
                if *tag == b'M' {
                    Self::Made(path, stamp)
                } else {
                    Self::Took(path, Base::Was(stamp))
                }
            }
            _ => return None,
        })
    }
}

#[test]
fn a_record_that_was_cut_short_is_skipped() {
    let mut bytes = Vec::new();
    Record::Took("a: b/c".as_ref(), Base::Absent).encode(&mut bytes).unwrap();
    let whole = Record::decode(&bytes[1..]);
    assert!(matches!(whole, Some(Record::Took(path, Base::Absent)) if path == "a: b/c"));
    assert!((1..bytes.len()).all(|end| Record::decode(&bytes[1..end]).is_none()));
}
