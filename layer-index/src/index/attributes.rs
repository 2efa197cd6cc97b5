//! What an entry's topmost layer says of it.

use std::ffi::{OsStr, OsString};

use plyfs_host::{Access, Object};
use rustix::io::Errno;

use super::Index;
use crate::markers::Markers;
use crate::tree::{Data, Entry};
use crate::{Metadata, Result};

impl Index {
    /// The attributes of `entry`, as its topmost layer has them.
    pub fn metadata(&self, entry: &Entry) -> Result<Metadata> {
        if let Some(metadata) = entry.place().0.covered() {
            return Ok(metadata);
        }
        if let Some((_, record)) = entry.in_image()? {
            return Ok(record.metadata());
        }
        let read = |object: Object<'_>, has_markers: bool| {
            let mut metadata = match object {
                Object::Open(dir) => dir.metadata()?,
                Object::At(dir, name) => dir.metadata_of(name)?.ok_or(Errno::STALE)?,
            };
            if has_markers && (self.rules.stored_owners || self.rules.stat_override.is_some()) {
                Markers::read(object, &mut metadata, &self.rules)?;
            }
            Ok(metadata)
        };
        let folder = entry.place().0;
        let mut metadata = match folder.unentered().filter(|_| entry.is_dir()) {
            Some((parent, name)) => {
                read(Object::At(&*parent.handle(&self.descriptors)?, name), !folder.is_mount_root)?
            }
            None => self
                .inspect(entry, |object| read(object, !folder.is_mount_root || !entry.is_dir()))?,
        };
        self.count_data_blocks(entry.data(), &mut metadata)?;
        Ok(metadata)
    }

    /// As [`metadata`](Self::metadata), but a file in a folder may show without its stored owner.
    #[doc(hidden)]
    pub fn raw_metadata(&self, entry: &Entry) -> Result<Metadata> {
        match entry.place() {
            (folder, Some(name)) if !folder.is_in_image() && entry.pinned().is_none() => {
                Ok(folder.metadata_of(name, &self.descriptors)?.ok_or(Errno::STALE)?)
            }
            _ => self.metadata(entry),
        }
    }

    /// The target of a symlink.
    pub fn read_link(&self, entry: &Entry) -> Result<OsString> {
        if let Some((layer, record)) = entry.in_image()? {
            return layer.image.link_target(&record);
        }
        self.inspect(entry, |object| match object {
            Object::At(dir, name) => Ok(dir.open(name, Access::Inspect)?.link_target()?),
            Object::Open(_) => Err(Errno::INVAL.into()),
        })
    }

    /// The names of the extended attributes as they are stored, markers included.
    pub fn xattr_names(&self, entry: &Entry) -> Result<Vec<OsString>> {
        if entry.place().0.covered().is_some() {
            return Ok(Vec::new());
        }
        match entry.in_image()? {
            Some((layer, record)) => Ok(layer.image.xattrs(&record)?.into_keys().collect()),
            None => self.inspect(entry, |object| Ok(object.xattr_names()?)),
        }
    }

    /// The value of the extended attribute that is stored as `key`.
    pub fn xattr(&self, entry: &Entry, key: &OsStr) -> Result<Option<Vec<u8>>> {
        if entry.place().0.covered().is_some() {
            return Ok(None);
        }
        match entry.in_image()? {
            Some((layer, record)) => Ok(layer.image.xattrs(&record)?.remove(key)),
            None => self.inspect(entry, |object| Ok(object.xattr(key)?)),
        }
    }

    /// Runs `action` on the topmost layer's file. That of an image gives `ENOTSUP`.
    #[doc(hidden)]
    pub fn inspect<T>(
        &self,
        entry: &Entry,
        action: impl FnOnce(Object<'_>) -> Result<T>,
    ) -> Result<T> {
        if let Some(file) = entry.pinned() {
            return action(Object::Open(file));
        }
        let (folder, name) = entry.place();
        let dir = folder.handle(&self.descriptors)?;
        action(name.map_or(Object::Open(&dir), |name| Object::At(&dir, name)))
    }

    /// A metacopy file takes the space of its data.
    pub(crate) fn count_data_blocks(&self, data: &Data, metadata: &mut Metadata) -> Result<()> {
        if let Data::Below(folder, name) = data {
            metadata.blocks =
                folder.metadata_of(name, &self.descriptors)?.ok_or(Errno::STALE)?.blocks;
        }
        Ok(())
    }
}
