//! For layers that change while they are in use: telling versions of a file apart, and keeping one.

use std::sync::Arc;

use plyfs_host::Handle;

use crate::tree::{Data, Entry, Form, Located};
use crate::{Device, Metadata, Timestamp};

/// What differs after any change to a file, or once another file has its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    /// The filesystem and inode number.
    pub file: (Device, u64),
    /// The length in bytes.
    pub size: u64,
    mtime: Timestamp,
    /// When the file or its attributes last changed.
    pub ctime: Timestamp,
}

impl From<&Metadata> for Version {
    fn from(&Metadata { filesystem, ino, size, mtime, ctime, .. }: &Metadata) -> Self {
        Self { file: (filesystem, ino), size, mtime, ctime }
    }
}

#[doc(hidden)]
impl Entry {
    /// The version in which a file of a [live](crate::Layers::live) folder was last seen.
    pub fn version(&self) -> Option<Version> {
        self.located().map(|file| file.version)
    }

    /// This file, as seen in another version.
    pub fn in_version(&self, version: Version) -> Self {
        self.edited(|file| (file.version, file.is_bare) = (version, false))
    }

    /// This file, reached through `handle` whatever becomes of its name.
    pub fn through(&self, handle: Arc<Handle>, share_of_budget: Option<Arc<()>>) -> Self {
        self.edited(|file| {
            if matches!(file.data, Data::Here) {
                file.pinned = Some((handle, share_of_budget));
            }
        })
    }

    /// Whether this file needs its name no more.
    pub fn is_pinned(&self) -> bool {
        self.pinned().is_some()
    }

    /// Whether both are directories that the same folders merge into.
    pub fn has_parts_of(&self, other: &Self) -> bool {
        let (Form::Dir(ours), Form::Dir(theirs)) = (&self.0, &other.0) else { return false };
        let [ours, theirs] =
            [ours, theirs].map(|dir| dir.parts.iter().map(|part| (part.layer, part.file)));
        ours.eq(theirs)
    }

    /// Whether both are directories with one listing.
    pub fn has_listing_of(&self, other: &Self) -> bool {
        matches!((&self.0, &other.0), (Form::Dir(a), Form::Dir(b)) if Arc::ptr_eq(a, b))
    }

    fn located(&self) -> Option<&Located> {
        let Form::Located(file) = &self.0 else { return None };
        Some(file)
    }

    fn edited(&self, edit: impl FnOnce(&mut Located)) -> Self {
        let Some(mut file) = self.located().cloned() else { return self.clone() };
        edit(&mut file);
        Self(Form::Located(file.into()))
    }
}
