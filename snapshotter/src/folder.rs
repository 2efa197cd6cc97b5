//! The folder of one snapshot.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plyfs_host::{Handle, Metadata, Rename, mount_table, replace_file, sync_folder};
use rustix::mount::{UnmountFlags, unmount};

use crate::record::Usage;

/// A user and a group.
pub(crate) type Owner = (u32, u32);

pub(crate) struct Folder(pub PathBuf);

impl Folder {
    pub(crate) fn record(&self) -> PathBuf {
        self.0.join("record")
    }

    /// The layer. The name is short, since a mount's options must hold it for every layer.
    pub(crate) fn layer(&self) -> PathBuf {
        self.0.join("fs")
    }

    pub(crate) fn work(&self) -> PathBuf {
        self.0.join("work")
    }

    /// Makes it, with an empty layer.
    pub(crate) fn create(&self, owner: Option<Owner>) -> io::Result<()> {
        [&self.0, &self.layer(), &self.work()].into_iter().try_for_each(fs::create_dir)?;
        // A container's root shows these, whatever the umask.
        fs::set_permissions(self.layer(), Permissions::from_mode(0o755))?;
        owner.map_or(Ok(()), |(user, group)| chown(self.layer(), Some(user), Some(group)))?;
        sync_folder(&self.layer())?;
        self.0.parent().map_or(Ok(()), sync_folder)
    }

    /// Replaces its record, in one step. [`Self::sync`] makes that last.
    pub(crate) fn write_record(&self, bytes: &[u8]) -> io::Result<()> {
        replace_file(&self.record(), bytes, &self.record().with_extension("new"))
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        sync_folder(&self.0)
    }

    /// What its layer takes of the disk. A file with several names counts once.
    pub(crate) fn usage(&self) -> Result<Usage> {
        let (mut usage, mut linked) = (Usage::default(), HashSet::new());
        let mut count = |file: &Metadata| {
            if !file.is_hard_linked() || linked.insert(file.ino) {
                usage.inodes += 1;
                usage.bytes += file.blocks * 512;
            }
        };
        let mut measure = || -> Result<()> {
            let root = Handle::open_root(&self.layer())?;
            count(&root.metadata()?);
            Ok(plyfs_overlay::visit_layer(&root, |_, _, file| {
                count(file);
                Ok(())
            })?)
        };
        measure().with_context(|| format!("cannot measure {:?}", self.layer()))?;
        Ok(usage)
    }

    /// Removes it, and first detaches whatever is mounted in it.
    pub(crate) fn remove(&self) -> Result<()> {
        detach_below(&self.0)?;
        let removed = empty(&self.0).and_then(|()| fs::remove_dir(&self.0));
        removed.with_context(|| format!("cannot remove {:?}", self.0))
    }
}

/// Overlays that use these mounts keep them, and their servers, until they end themselves.
pub(crate) fn detach_below(folder: &Path) -> Result<()> {
    let table = mount_table().context("cannot read the mount table")?;
    for entry in table.iter().rev().filter(|entry| entry.mountpoint.starts_with(folder)) {
        unmount(&entry.mountpoint, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
            .with_context(|| format!("cannot unmount {:?}", entry.mountpoint))?;
    }
    Ok(())
}

/// A container can nest folders deeper than any stack or table of descriptors reaches. So each
/// subfolder is first moved to the top, under its inode number.
fn empty(path: &Path) -> io::Result<()> {
    let top = Handle::open_root(path)?;
    let mut pending = top.names()?;
    while let Some(name) = pending.pop() {
        if !top.metadata_of(&name)?.is_some_and(|found| found.is_dir()) {
            top.unlink(&name)?;
            continue;
        }
        let folder = top.open_dir(&name)?;
        for inner in folder.names()? {
            match folder.metadata_of(&inner)?.filter(Metadata::is_dir) {
                Some(subfolder) => {
                    let moved = OsString::from(subfolder.ino.to_string());
                    folder.rename(&inner, (&top, &moved), Rename::Replace)?;
                    pending.push(moved);
                }
                None => folder.unlink(&inner)?,
            }
        }
        top.remove_dir(&name)?;
    }
    Ok(())
}
