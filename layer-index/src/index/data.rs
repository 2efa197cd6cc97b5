//! A file's data, also while its layer changes.

use std::sync::Arc;

use plyfs_host::{Access, Contents, Handle, Object};
use rustix::io::Errno;

use super::Index;
use crate::tree::{Data, Entry, Form, Located, Version};
use crate::{Error, FileKind, Result};

impl Index {
    /// Opens a regular file's contents for reading.
    #[doc(hidden)]
    pub fn open_data(&self, entry: &Entry) -> Result<Contents> {
        if let Some((layer, record)) = entry.in_image()?.filter(|_| !entry.is_dir()) {
            return layer.contents(&record, &self.descriptors);
        }
        if let Some(file) = entry.pinned() {
            return Ok(Contents::whole(file.reopen(Access::Read)?.into()));
        }
        let (folder, Some(name)) = entry.place() else {
            return Err(Errno::ISDIR.into());
        };
        match entry.data() {
            Data::Here => folder.contents_of(name, &self.descriptors),
            Data::Below(folder, name) => folder.contents_of(name, &self.descriptors),
            Data::Missing => {
                let missing = Error::because(Errno::NOENT, "no data-only layer has its data");
                Err(folder.blame(name, missing))
            }
        }
    }

    /// The regular file `entry` in a form that outlives its name in the first layer, if it has one.
    /// That may take a descriptor, and then a `share`.
    #[doc(hidden)]
    pub fn pin(
        &self,
        entry: &Entry,
        share: impl FnOnce() -> Option<Arc<()>>,
    ) -> Result<Option<Entry>> {
        let (folder, name) = entry.place();
        if folder.layer > 0 || folder.is_in_image() || entry.pinned().is_some() {
            return Ok(Some(entry.clone()));
        }
        let parent = match &entry.0 {
            Form::Listed { parent, .. } => parent,
            Form::Located(file) if matches!(file.data, Data::Here) => &file.parent,
            _ => return Ok(None),
        };
        let dir = folder.handle(&self.descriptors)?;
        let Some(share) = dir.keeps_removed_files()?.then(share).flatten() else { return Ok(None) };
        let name = name.ok_or(Errno::ISDIR)?;
        let file = dir.open(name, Access::Inspect)?;
        let metadata = file.metadata()?;
        if metadata.kind != FileKind::File {
            return Err(Errno::STALE.into());
        }
        let located = Located {
            parent: parent.clone(),
            folder: folder.clone(),
            name: name.into(),
            data: Data::Here,
            version: (&metadata).into(),
            is_bare: false,
            pinned: Some((file.into(), Some(share))),
        };
        Ok(Some(Entry(Form::Located(located.into()))))
    }

    /// The version that a file of a folder has now.
    #[doc(hidden)]
    pub fn version_now(&self, entry: &Entry) -> Result<Version> {
        self.inspect(entry, |object| match object {
            Object::Open(file) => Ok(Version::from(&file.metadata()?)),
            Object::At(dir, name) => {
                Ok(Version::from(&dir.metadata_of(name)?.ok_or(Errno::NOENT)?))
            }
        })
    }

    /// The host's folders that merge into `dir` and may change.
    #[doc(hidden)]
    pub fn folders_of(&self, dir: &Entry) -> Result<Vec<Arc<Handle>>> {
        let Form::Dir(dir) = &dir.0 else { return Err(Errno::NOTDIR.into()) };
        let folders = dir.parts.iter().filter(|it| !it.is_in_image() && it.covered().is_none());
        folders
            .filter(|folder| folder.sealed.is_none())
            .map(|folder| folder.handle(self.descriptors()))
            .collect()
    }
}
