//! The key of a build step: a digest of all that its result depends on.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, lgetxattr, llistxattr};
use rustix::io::Errno;

use crate::disk::paths_in;
use crate::error::Context;
use crate::layer::owners::HOST_LABEL;
use crate::oci::{Digest, Hashing};

/// Linux's limit on an attribute, and on a file's list of them.
const LARGEST_XATTR: usize = 1 << 16;

/// Collects the inputs of a step. Different inputs give different keys.
#[derive(Default)]
pub struct StepKey {
    digest: Digest,
    /// Each tree, with a digest of its entries' change times.
    trees: Vec<(PathBuf, Digest)>,
}

impl StepKey {
    /// Adds a setting, and its values in order.
    pub fn add<T: AsRef<OsStr>>(&mut self, setting: &str, values: impl IntoIterator<Item = T>) {
        self.digest = self.digest.then(Digest::of(setting).hex());
        for value in values {
            self.digest = self.digest.then([b"=", value.as_ref().as_bytes()].concat());
        }
    }

    /// Adds a file, or a folder with all in it: names, types, modes, owners, attributes and
    /// contents. Its place and its times do not count, so a fresh checkout gives the same key.
    pub fn add_tree(&mut self, root: &Path) -> io::Result<()> {
        let mut buffer = vec![0; LARGEST_XATTR];
        let mut first_names = std::collections::HashMap::new();
        let times = walk(root, |path, found| {
            let name = path.strip_prefix(root).unwrap_or(path);
            self.add("entry", [name]);
            let numbers =
                [found.mode().into(), found.uid().into(), found.gid().into(), found.rdev()];
            self.add("stat", numbers.map(|number: u64| number.to_string()));
            self.add_xattrs(path, &mut buffer)?;
            if found.is_symlink() {
                self.add("target", [fs::read_link(path)?]);
            } else if found.is_file() {
                let first =
                    first_names.entry((found.dev(), found.ino())).or_insert(name.to_owned());
                match first == name {
                    true => self.add("data", [digest_of_file(path)?.hex()]),
                    false => self.add("link", [first]),
                }
            }
            Ok(())
        })?;
        self.trees.push((root.into(), times));
        Ok(())
    }

    /// A tree that has been touched since it was added, and so may not be what the step saw.
    pub fn touched_tree(&self) -> io::Result<Option<&Path>> {
        for (root, times) in &self.trees {
            if walk(root, |_, _| Ok(())).if_there()? != Some(*times) {
                return Ok(Some(root));
            }
        }
        Ok(None)
    }

    pub(crate) fn digest(&self) -> Digest {
        self.digest
    }

    fn add_xattrs(&mut self, path: &Path, buffer: &mut [u8]) -> io::Result<()> {
        let length = match llistxattr(path, &mut *buffer) {
            Err(Errno::NOTSUP) => 0,
            listed => listed?,
        };
        let list = buffer[..length].to_vec();
        let mut names: Vec<_> = list.split(|&byte| byte == 0).map(OsStr::from_bytes).collect();
        names.retain(|&name| !name.is_empty() && name != HOST_LABEL);
        names.sort_unstable();
        for name in names {
            let length = lgetxattr(path, name, &mut *buffer)?;
            self.add("attribute", [name, OsStr::from_bytes(&buffer[..length])]);
        }
        Ok(())
    }
}

/// Visits each entry in a fixed order. Gives a digest that differs once any has been changed.
fn walk(
    root: &Path,
    mut visit: impl FnMut(&Path, &Metadata) -> io::Result<()>,
) -> io::Result<Digest> {
    let (mut pending, mut times) = (vec![root.to_owned()], Digest::default());
    while let Some(path) = pending.pop() {
        let found = path.symlink_metadata().at(&path)?;
        times = times.then(format!("{} {}.{}", found.ino(), found.ctime(), found.ctime_nsec()));
        visit(&path, &found).at(&path)?;
        if found.is_dir() {
            let mut paths = paths_in(&path)?;
            paths.sort_unstable_by(|a, b| b.cmp(a));
            pending.extend(paths);
        }
    }
    Ok(times)
}

fn digest_of_file(path: &Path) -> io::Result<Digest> {
    // It may have become a pipe since it was looked at.
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
    let mut file = File::options().read(true).custom_flags(flags).open(path)?;
    let mut hash = Hashing::new(io::sink());
    io::copy(&mut file, &mut hash).map(|_| hash.result().0)
}
