//! Putting an upper file in the place of whatever the lower layer has under its name.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use plyfs_layer_index::host::{Access, Contents, Handle, Object, Rename};
use plyfs_layer_index::{FileKind, Metadata, Result};
use rustix::io::Errno;

use super::attributes;
use super::fold::Level;
use crate::copy_data::copy_data;
use crate::upper::{At, Shape, Upper, make};

/// Where a copy is made. An upper whiteout hides it, and has the next run delete it after a crash.
const STAGING: &str = ".plyfs-apply";

pub(super) struct Transfer<'a> {
    upper: &'a Upper,
    target: &'a Handle,
    /// The copies of hard-linked files, by the upper inode.
    copies: HashMap<u64, PathBuf>,
}

impl<'a> Transfer<'a> {
    pub(super) fn new(upper: &'a Upper, target: &'a Handle) -> Self {
        Self { upper, target, copies: HashMap::new() }
    }

    /// Returns whether the file itself has moved. Between filesystems it is copied.
    pub(super) fn put(&mut self, level: &mut Level, name: &OsStr, real: &Metadata) -> Result<bool> {
        let (upper, to) = (self.upper, (&level.to, name));
        let file = upper.open(&level.from, name, real.kind, Access::Inspect)?;
        if level.to.metadata_of(name)?.is_some_and(|there| there.is_dir()) {
            clear(to)?;
        }
        if real.filesystem == level.to.metadata()?.filesystem {
            attributes::drop_history(upper, &file)?;
            if real.kind == FileKind::File {
                upper.sync(&file)?;
            }
            match upper.as_owner(&[Object::Open(&level.from)], || {
                Ok(level.from.rename(name, (to.0, to.1), Rename::Replace)?)
            }) {
                Err(error) if error.is(Errno::XDEV) => {}
                // A rename between two links to one file leaves both.
                moved => {
                    return moved
                        .and_then(|()| Ok(upper.metadata_of(&level.from, name)?.is_none()));
                }
            }
        }
        let staging = level.staging(upper)?;
        let staging = (&level.to, &*staging);
        match self.copies.get(&real.ino) {
            Some(first) => self.open_copy(first)?.link(staging)?,
            None => self.copy(&file, real, staging)?,
        }
        staging.0.rename(staging.1, (&level.to, name), Rename::Replace)?;
        if real.is_hard_linked() {
            self.copies.entry(real.ino).or_insert_with(|| level.path.join(name));
        }
        Ok(false)
    }

    fn copy(&self, file: &Handle, real: &Metadata, at: At<'_>) -> Result<()> {
        let target = (real.kind == FileKind::Symlink).then(|| file.link_target()).transpose()?;
        let shape = Shape {
            kind: real.kind,
            rdev: real.rdev,
            target: target.as_deref().unwrap_or_default(),
        };
        let (copy, is_file) = (make(at, shape, 0o600)?, real.kind == FileKind::File);
        if is_file {
            copy_data(
                &Contents::whole(self.upper.reopen(file, Access::Read)?.into()),
                &copy,
                u64::MAX,
            )?;
        }
        attributes::copy_to_file(self.upper, (file, real), &copy)?;
        if is_file { self.upper.sync(&copy) } else { Ok(()) }
    }

    fn open_copy(&self, path: &std::path::Path) -> Result<Handle> {
        let root = self.target.reopen(Access::Inspect)?;
        Ok(path.iter().try_fold(root, |dir, name| dir.open(name, Access::Inspect))?)
    }
}

impl Level {
    fn staging(&mut self, upper: &Upper) -> Result<OsString> {
        if let Some(name) = &self.staging {
            return Ok(name.clone());
        }
        let name = hidden_name(upper, &self.from, &self.to)?;
        // Last of all, it is taken for any other whiteout.
        self.names.insert(0, name.clone());
        Ok(self.staging.insert(name).clone())
    }
}

/// A name that is free in the lower directory `to`, with a new whiteout over it in `from`.
pub(super) fn hidden_name(upper: &Upper, from: &Handle, to: &Handle) -> Result<OsString> {
    let mut name = OsString::from(STAGING);
    while upper.metadata_of(from, &name)?.is_some()
        || to.metadata_of(&name)?.is_some()
        || to.escapes(&name)?
    {
        name.push("-");
    }
    upper.add_whiteout((from, &name))?;
    upper.sync(from)?;
    Ok(name)
}

/// The true mode comes back with the upper directory's attributes.
pub(super) fn make_writable(dir: &Handle) -> Result<()> {
    let (metadata, user) = (dir.metadata()?, rustix::process::geteuid().as_raw());
    match metadata.permissions & 0o700 != 0o700 && metadata.uid == user {
        true => Ok(dir.set_permissions(metadata.permissions | 0o700)?),
        false => Ok(()),
    }
}

/// Deletes what is under a name, with all that it holds. Mounts are not entered.
pub(super) fn clear((dir, name): At<'_>) -> Result<()> {
    let mut open: Vec<(Handle, OsString, Vec<OsString>)> = Vec::new();
    let mut next = Some(name.to_owned());
    loop {
        let parent = open.last().map_or(dir, |(dir, ..)| dir);
        if let Some(name) = next.take() {
            match parent.metadata_of(&name)? {
                Some(found) if found.is_dir() => {
                    let below = parent.open_dir(&name)?;
                    make_writable(&below)?;
                    let names = below.names()?;
                    open.push((below, name, names));
                }
                Some(_) => parent.unlink(&name)?,
                None => {}
            }
        }
        let Some((_, name, names)) = open.last_mut() else { return Ok(()) };
        next = names.pop();
        if next.is_none() {
            let name = std::mem::take(name);
            open.pop();
            open.last().map_or(dir, |(dir, ..)| dir).remove_dir(&name)?;
        }
    }
}
