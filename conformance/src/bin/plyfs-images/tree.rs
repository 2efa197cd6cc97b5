//! All that an image says of its entries, as a mounted or unpacked folder shows it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::fs::{self, File};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{lgetxattr, llistxattr, major, minor};
use sha2::{Digest, Sha256};

#[derive(Clone)]
pub(crate) struct Tree(BTreeMap<PathBuf, Entry>);

#[derive(Clone, PartialEq, Eq)]
struct Entry {
    /// With the type.
    mode: u32,
    owner: (u32, u32),
    mtime: (i64, i64),
    /// The count and the first name, for all but directories.
    links: Option<(u64, PathBuf)>,
    contents: String,
    xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Tree {
    pub(crate) fn read(root: &Path) -> Result<Self> {
        let (mut entries, mut first_names) = (BTreeMap::new(), HashMap::new());
        let mut pending = BTreeSet::from([PathBuf::from(".")]);
        while let Some(name) = pending.pop_first() {
            let path = root.join(&name);
            let mut read = || {
                let stat = path.symlink_metadata()?;
                if stat.is_dir() {
                    for child in fs::read_dir(&path)? {
                        pending.insert(name.join(child?.file_name()));
                    }
                }
                let first = first_names.entry((stat.dev(), stat.ino())).or_insert(name.clone());
                anyhow::Ok(Entry {
                    mode: stat.mode(),
                    owner: (stat.uid(), stat.gid()),
                    mtime: (stat.mtime(), stat.mtime_nsec()),
                    links: (!stat.is_dir()).then(|| (stat.nlink(), first.clone())),
                    contents: contents(&path, &stat)?,
                    xattrs: xattrs(&path)?,
                })
            };
            let entry = read().with_context(|| format!("cannot read {path:?}"))?;
            entries.insert(name, entry);
        }
        Ok(Self(entries))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Fills in from `other` what umoci loses: attributes with an empty value, and the time of a
    /// directory that it left at its own clock, which read `ran`.
    pub(crate) fn make_up_for_umoci(&mut self, other: &Self, ran: RangeInclusive<i64>) {
        for (path, entry) in &mut self.0 {
            let Some(other) = other.0.get(path) else { continue };
            if entry.links.is_none() && ran.contains(&entry.mtime.0) {
                entry.mtime = other.mtime;
            }
            for (name, _) in other.xattrs.iter().filter(|(_, value)| value.is_empty()) {
                entry.xattrs.entry(name.clone()).or_default();
            }
        }
    }

    pub(crate) fn differences(&self, expected: &Self) -> Vec<String> {
        let paths: BTreeSet<_> = self.0.keys().chain(expected.0.keys()).collect();
        let show = |tree: &Self, path| tree.0.get(path).map_or("nothing".into(), Entry::to_string);
        let differing = paths.into_iter().filter(|&path| self.0.get(path) != expected.0.get(path));
        differing
            .map(|path| {
                format!("{path:?}\n    is  {}\n    not {}", show(self, path), show(expected, path))
            })
            .collect()
    }
}

impl fmt::Display for Tree {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(path, entry)| writeln!(out, "{} {entry}", escaped(path)))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mode, owner: (uid, gid), mtime: (seconds, nanoseconds), contents, .. } = self;
        write!(out, "{mode:06o} {uid}:{gid} {seconds}+{nanoseconds:09} {contents}")?;
        if let Some((count, first)) = &self.links {
            write!(out, " links={count}:{}", escaped(first))?;
        }
        self.xattrs.iter().try_for_each(|(name, value)| {
            write!(out, " {}=\"{}\"", name.escape_ascii(), value.escape_ascii())
        })
    }
}

fn escaped(path: &Path) -> String {
    format!("\"{}\"", path.as_os_str().as_bytes().escape_ascii())
}

fn contents(path: &Path, stat: &fs::Metadata) -> Result<String> {
    Ok(match stat.file_type() {
        kind if kind.is_dir() => "directory".into(),
        kind if kind.is_symlink() => format!("{}:{}", stat.len(), escaped(&fs::read_link(path)?)),
        kind if kind.is_file() => {
            let mut hash = Sha256::new();
            std::io::copy(&mut File::open(path)?, &mut hash)?;
            format!("{}:{:x}", stat.len(), hash.finalize())
        }
        _ => format!("{},{}", major(stat.rdev() as _), minor(stat.rdev() as _)),
    })
}

fn xattrs(path: &Path) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let (mut names, mut value) = ([0; 1 << 16], [0; 1 << 16]);
    let length = llistxattr(path, &mut names[..])?;
    let names = names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names
        .map(|name| {
            let length = lgetxattr(path, name, &mut value[..])?;
            Ok((name.into(), value[..length].into()))
        })
        .collect()
}
