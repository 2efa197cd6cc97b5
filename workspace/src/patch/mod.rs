//! The changes to files and symlinks, in git's patch format.

mod binary;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use plyfs_overlay::{Change, ChangeKind, ChangeSet, FileKind, Original, Side};
use serde::{Deserialize, Serialize};
use similar::{ChangeTag, TextDiff};

use crate::Text;

/// A larger file counts as binary.
const LARGEST_TEXT: usize = 16 << 20;
/// git applies no patch of this size, so a larger file is only named.
const LARGEST_FILE: u64 = 1 << 30;
/// After this a file's hunks are still right, but may be longer than they need be.
const PATIENCE: Duration = Duration::from_secs(1);
const SYMLINK: u32 = 0o120000;

/// A file or symlink, as git knows it.
struct Blob<'a> {
    path: &'a Path,
    /// Its path in the patch.
    name: &'a Path,
    mode: u32,
    size: u64,
    set: &'a ChangeSet<'a>,
    side: Side,
    /// `None` if it is no text.
    text: Option<Vec<u8>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Patch {
    pub text: Vec<u8>,
    /// Sorted by path.
    pub files: Vec<FileStat>,
}

#[derive(Serialize, Deserialize)]
pub struct FileStat {
    pub path: Text,
    /// Only for a rename.
    pub from: Option<Text>,
    /// `None` unless it is text.
    pub lines: Option<Lines>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lines {
    pub added: usize,
    pub removed: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    Counts,
    Text,
}

struct Writer {
    detail: Detail,
    files: Vec<FileStat>,
    /// These come first, since a new folder may take a deleted file's name, and the reverse.
    deletions: Vec<u8>,
    rest: Vec<u8>,
}

/// For those of `changes` that lie in the directory `inner`.
pub(crate) fn of(
    set: &ChangeSet<'_>,
    changes: &[Change],
    inner: &Path,
    detail: Detail,
) -> Result<Patch> {
    let (mut paths, mut moves) = (BTreeSet::new(), BTreeMap::new());
    // Those whose contents are known to be what they were.
    let mut same_data = BTreeSet::new();
    for change in changes.iter().filter(|change| change.path.starts_with(inner)) {
        match (change.kind, &change.from) {
            (ChangeKind::Metadata, None) if !change.is_dir => {
                same_data.insert(change.path.clone());
                paths.insert(change.path.clone());
            }
            (ChangeKind::Metadata | ChangeKind::Added, _) if change.is_dir => {}
            (kind, from) => {
                paths.extend(leaves(set, Side::After, &change.path)?);
                paths.extend(leaves(set, Side::Before, &change.path)?);
                let Some(from) = from.as_ref().filter(|_| kind == ChangeKind::Renamed) else {
                    continue;
                };
                paths.extend(leaves(set, Side::After, from)?);
                for old in leaves(set, Side::Before, from)? {
                    let new: PathBuf = change.path.iter().chain(old.strip_prefix(from)?).collect();
                    paths.insert(old.clone());
                    moves.insert(old, new);
                }
            }
        }
    }
    // Only a move between names that are otherwise unused means the same to every tool.
    let mut patch = Writer { detail, files: Vec::new(), deletions: Vec::new(), rest: Vec::new() };
    let mut moved = BTreeSet::<&PathBuf>::new();
    for (from, to) in &moves {
        if !moved.contains(to)
            && set.metadata(Side::After, from)?.is_none()
            && set.metadata(Side::Before, to)?.is_none()
            && let (Some(old), Some(new)) =
                (blob((set, inner), Side::Before, from)?, blob((set, inner), Side::After, to)?)
            && old.mode != SYMLINK
            && new.mode != SYMLINK
        {
            patch.add(Some(&old), Some(&new))?;
            moved.extend([from, to]);
        }
    }
    for path in paths.iter().filter(|path| !moved.contains(path)) {
        match (blob((set, inner), Side::Before, path)?, blob((set, inner), Side::After, path)?) {
            (Some(old), Some(new)) if same_data.contains(path) => {
                let bare = |blob| Blob { text: Some(Vec::new()), ..blob };
                patch.add(Some(&bare(old)), Some(&bare(new)))?;
            }
            (Some(old), Some(new)) if (old.mode == SYMLINK) != (new.mode == SYMLINK) => {
                patch.add(Some(&old), None)?;
                patch.add(None, Some(&new))?;
            }
            (old, new) => patch.add(old.as_ref(), new.as_ref())?,
        }
    }
    patch.files.sort_by(|a, b| a.path.cmp(&b.path));
    let text =
        if detail == Detail::Text { [patch.deletions, patch.rest].concat() } else { Vec::new() };
    Ok(Patch { text, files: patch.files })
}

/// Everything but folders at or under `top`.
fn leaves(set: &ChangeSet<'_>, side: Side, top: &Path) -> Result<Vec<PathBuf>> {
    let (mut found, mut pending) = (Vec::new(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        match set.metadata(side, &path)? {
            Some(metadata) if metadata.is_dir() => {
                let names = set.names(side, &path).with_context(|| format!("cannot list {path:?}"));
                pending.extend(names?.iter().map(|name| path.join(name)));
            }
            Some(_) => found.push(path),
            None => {}
        }
    }
    Ok(found)
}

fn blob<'a>(
    (set, inner): (&'a ChangeSet<'a>, &Path),
    side: Side,
    path: &'a Path,
) -> Result<Option<Blob<'a>>> {
    let name = path.strip_prefix(inner)?;
    let mode_of = |permissions| if permissions & 0o100 != 0 { 0o100755 } else { 0o100644 };
    // A later edit of the real file will be merged, so it must not show as one that is taken back.
    if side == Side::Before
        && let Some(Original { data: text, permissions }) = set.original(path)?
        && !text.contains(&0)
    {
        let (mode, size) = (mode_of(permissions), text.len() as u64);
        return Ok(Some(Blob { path, name, mode, size, set, side, text: Some(text) }));
    }
    let Some(metadata) = set.metadata(side, path)? else { return Ok(None) };
    let mode = match metadata.kind {
        FileKind::Symlink => SYMLINK,
        FileKind::File => mode_of(metadata.permissions),
        _ => return Ok(None),
    };
    let read =
        || set.read(side, path, LARGEST_TEXT).with_context(|| format!("cannot read {path:?}"));
    let data = (metadata.size <= LARGEST_TEXT as u64).then(read).transpose()?;
    let text = data.filter(|data| !data.contains(&0));
    let size = text.as_ref().map_or(metadata.size, |text| text.len() as u64);
    Ok(Some(Blob { path, name, mode, size, set, side, text }))
}

impl Blob<'_> {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        if let Some(text) = &self.text {
            return out.write_all(text);
        }
        let tree = self.set.tree(self.side);
        let (entry, _) = tree.resolve(self.path)?.ok_or(io::ErrorKind::NotFound)?;
        tree.open_data(&entry)?.copy_to(out, self.size)
    }
}

/// What follows the header for a change from `old` to `new`, one of which is no text. It is empty if
/// their contents are the same.
fn binary_section(old: Option<&Blob<'_>>, new: Option<&Blob<'_>>) -> io::Result<Vec<u8>> {
    let id = |blob: Option<&Blob<'_>>| match blob {
        Some(blob) => binary::object_id(blob.size, |out| blob.write(out)),
        None => Ok("0".repeat(40)),
    };
    let (before, after, mut section) = (id(old)?, id(new)?, Vec::new());
    if before == after {
        return Ok(section);
    }
    let mode = old.zip(new).filter(|(old, new)| old.mode == new.mode);
    let mode = mode.map(|(old, _)| format!(" {:o}", old.mode)).unwrap_or_default();
    writeln!(section, "index {before}..{after}{mode}\nGIT binary patch")?;
    // The second is for `git apply --reverse`.
    for blob in [new, old] {
        let write = |out: &mut dyn Write| blob.map_or(Ok(()), |blob| blob.write(out));
        binary::write_literal(&mut section, blob.map_or(0, |blob| blob.size), write)?;
    }
    Ok(section)
}

impl Writer {
    fn add(&mut self, old: Option<&Blob<'_>>, new: Option<&Blob<'_>>) -> Result<()> {
        let (Some(a), Some(b)) = (old.or(new), new.or(old)) else { return Ok(()) };
        let label = |prefix, blob: Option<&Blob<'_>>| match blob {
            Some(blob) => quoted(prefix, blob.name),
            None => "/dev/null".into(),
        };
        let (old_label, new_label) = (label("a/", old), label("b/", new));
        let mut header = match (old, new) {
            (None, _) => format!("new file mode {:o}\n", b.mode),
            (_, None) => format!("deleted file mode {:o}\n", a.mode),
            _ if a.mode != b.mode => format!("old mode {:o}\nnew mode {:o}\n", a.mode, b.mode),
            _ => String::new(),
        };
        if a.path != b.path {
            let (from, to) = (quoted("", a.name), quoted("", b.name));
            header += &format!("rename from {from}\nrename to {to}\n");
        }
        let out = if new.is_none() { &mut self.deletions } else { &mut self.rest };
        let title = format!("diff --git {} {}\n", quoted("a/", a.name), quoted("b/", b.name));
        let from = (a.name != b.name).then(|| Text::new(a.name));
        let mut stat = FileStat { path: Text::new(b.name), from, lines: None };
        let [Some(before), Some(after)] =
            [old, new].map(|blob| blob.map_or(Some(&[][..]), |blob| blob.text.as_deref()))
        else {
            let section = match a.size.max(b.size) < LARGEST_FILE && self.detail == Detail::Text {
                true => {
                    binary_section(old, new).with_context(|| format!("cannot read {:?}", b.path))?
                }
                // At which git stops, so that no tree passes for whole without it.
                false => format!("Binary files {old_label} and {new_label} differ\n").into(),
            };
            if !(header.is_empty() && section.is_empty()) {
                out.extend([title.as_bytes(), header.as_bytes(), &section].into_iter().flatten());
                self.files.push(stat);
            }
            return Ok(());
        };
        if header.is_empty() && before == after {
            return Ok(());
        }
        // patch(1) learns only from this line that a file is a symlink, or is empty and must go.
        match (old, new) {
            (Some(_), None) if before.is_empty() => header += "index e69de29..0000000\n",
            (Some(_), Some(_)) if a.mode == SYMLINK => header += "index 1111111..2222222 120000\n",
            _ => {}
        }
        write!(out, "{title}{header}")?;
        let lines = stat.lines.insert(Lines::default());
        if before != after {
            writeln!(out, "--- {old_label}\n+++ {new_label}")?;
            *lines = write_hunks(out, before, after)?;
        }
        self.files.push(stat);
        Ok(())
    }
}

fn write_hunks(out: &mut Vec<u8>, before: &[u8], after: &[u8]) -> Result<Lines> {
    let mut lines = Lines::default();
    // Split here, because the crate also ends a line at a lone carriage return.
    let [before, after] =
        [before, after].map(|text| text.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>());
    let diff = TextDiff::configure().timeout(PATIENCE).diff_slices(&before, &after);
    for hunk in diff.unified_diff().iter_hunks() {
        writeln!(out, "{}", hunk.header())?;
        for line in hunk.iter_changes() {
            lines.added += usize::from(line.tag() == ChangeTag::Insert);
            lines.removed += usize::from(line.tag() == ChangeTag::Delete);
            write!(out, "{}", line.tag())?;
            out.extend(line.value());
            if !line.value().ends_with(b"\n") {
                out.extend(b"\n\\ No newline at end of file\n");
            }
        }
    }
    Ok(lines)
}

/// A name as git writes it: in quotes and with octal escapes, unless it is plain ASCII.
fn quoted(prefix: &str, path: &Path) -> String {
    let name = path.as_os_str().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let escape = |byte: &u8| match is_plain(byte) || *byte == b' ' {
        true => char::from(*byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    let quote = if name.iter().all(is_plain) { "" } else { "\"" };
    format!("{quote}{prefix}{}{quote}", name.iter().map(escape).collect::<String>())
}
