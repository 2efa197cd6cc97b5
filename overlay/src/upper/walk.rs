//! Visiting every file of an upper layer, at any depth and with a handful of descriptors.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use plyfs_layer_index::host::{Access, Handle, Object};
use plyfs_layer_index::{FileKind, Metadata, Result};
use rustix::io::Errno;

use super::owner_access::OwnerAccess;
use super::{Upper, work};

/// Writes the files of the upper layer at `upper` to the disk, and nothing else of its filesystem.
pub fn sync_tree(upper: &Path) -> io::Result<()> {
    Ok(sync_all(&OwnerAccess::default(), &Handle::open_root(upper)?)?)
}

pub(crate) fn sync_below(upper: &Upper) -> Result<()> {
    sync_all(&upper.access, &upper.root)
}

fn sync_all(access: &OwnerAccess, root: &Handle) -> Result<()> {
    let sync = |file: &Handle| {
        let readable = access.run(&[Object::Open(file)], || Ok(file.reopen(Access::Read)?))?;
        Ok(readable.sync(false)?)
    };
    walk(access, root, |dir, name, metadata| match metadata.kind {
        FileKind::File | FileKind::Directory => {
            sync(&access.run(&[Object::Open(dir)], || Ok(dir.open(name, Access::Inspect)?))?)
        }
        _ => Ok(()),
    })?;
    sync(root)
}

/// Calls `visit` for each entry below `root`. One that goes away meanwhile is skipped.
pub(super) fn walk(
    access: &OwnerAccess,
    root: &Handle,
    mut visit: impl FnMut(&Handle, &OsStr, &Metadata) -> Result<()>,
) -> Result<()> {
    let mut pending: Vec<Vec<OsString>> = vec![Vec::new()];
    while let Some(path) = pending.pop() {
        let listed = open_path(access, root, &path).and_then(|dir| {
            let names = access.run(&[Object::Open(&dir)], || work::names_in(&dir))?;
            Ok((dir, names))
        });
        let Some((dir, names)) = unless_gone(listed)? else { continue };
        for name in names {
            let Some(metadata) =
                access.run(&[Object::Open(&dir)], || Ok(dir.metadata_of(&name)?))?
            else {
                continue;
            };
            unless_gone(visit(&dir, &name, &metadata))?;
            if metadata.is_dir() {
                pending.push([&path[..], &[name]].concat());
            }
        }
    }
    Ok(())
}

fn open_path(access: &OwnerAccess, root: &Handle, path: &[OsString]) -> Result<Handle> {
    path.iter().try_fold(root.reopen(Access::Inspect)?, |dir, name| {
        access.run(&[Object::Open(&dir)], || Ok(dir.open_dir(name)?))
    })
}

fn unless_gone<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is(Errno::NOENT) || error.is(Errno::XDEV) => Ok(None),
        other => other.map(Some),
    }
}
