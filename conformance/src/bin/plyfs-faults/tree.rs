//! All that programs can see of a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cases::UNSYNCED;

/// The lower layer is older than this, and every change is younger.
const RECENT: i64 = 1_500_000_000;

/// By path and aspect.
#[derive(PartialEq, Eq)]
pub(crate) struct Tree(BTreeMap<(PathBuf, &'static str), Vec<u8>>);

impl Tree {
    pub(crate) fn read(root: &Path) -> Result<Self> {
        let (mut tree, mut pending) = (Self(BTreeMap::new()), vec![PathBuf::new()]);
        while let Some(name) = pending.pop() {
            tree.add(&root.join(&name), &name, &mut pending)
                .with_context(|| format!("cannot read {name:?}"))?;
        }
        Ok(tree)
    }

    fn add(&mut self, path: &Path, name: &Path, pending: &mut Vec<PathBuf>) -> Result<()> {
        let stat = path.symlink_metadata()?;
        let mut note = |aspect, value: Vec<u8>| self.0.insert((name.into(), aspect), value);
        note("mode", format!("{:o}", stat.mode()).into());
        note("owner", format!("{}:{}", stat.uid(), stat.gid()).into());
        note("xattrs", xattrs(path)?);
        if stat.is_dir() {
            for entry in fs::read_dir(path)? {
                pending.extend(
                    Some(name.join(entry?.file_name())).filter(|it| it != Path::new(UNSYNCED)),
                );
            }
            return Ok(());
        }
        note("links", stat.nlink().to_string().into());
        note("size", stat.len().to_string().into());
        note("mtime", stat.mtime().min(RECENT).to_string().into());
        let contents = match stat.file_type() {
            kind if kind.is_file() => fs::read(path)?,
            kind if kind.is_symlink() => fs::read_link(path)?.as_os_str().as_bytes().into(),
            _ => stat.rdev().to_string().into(),
        };
        note("contents", contents);
        Ok(())
    }

    pub(crate) fn differences(&self, expected: &Self, ignored: &[&str]) -> Vec<String> {
        let keys: BTreeSet<_> = self.0.keys().chain(expected.0.keys()).collect();
        let show = |value: Option<&Vec<u8>>| match value {
            Some(value) => value[..value.len().min(40)].escape_ascii().to_string(),
            None => "nothing".into(),
        };
        let compared = keys.into_iter().filter(|key| !ignored.contains(&key.1));
        let values = compared.map(|key| (key, self.0.get(key), expected.0.get(key)));
        values
            .filter(|(_, got, wanted)| got != wanted)
            .map(|((path, aspect), got, wanted)| {
                format!("{aspect} of {path:?} is {}, not {}", show(got), show(wanted))
            })
            .collect()
    }
}

fn xattrs(path: &Path) -> Result<Vec<u8>> {
    let (mut names, mut value, mut all) = ([0; 1024], [0; 1024], Vec::new());
    let length = rustix::fs::llistxattr(path, &mut names)?;
    let names: BTreeSet<_> = names[..length].split(|&byte| byte == 0).collect();
    for name in names.into_iter().filter(|name| !name.is_empty()) {
        let length = rustix::fs::lgetxattr(path, name, &mut value)?;
        all.extend([name, b"=", &value[..length], b" "].concat());
    }
    Ok(all)
}
