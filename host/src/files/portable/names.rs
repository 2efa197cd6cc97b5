//! Names on a filesystem that may ignore case and Unicode form, as APFS does.
//!
//! A name that such a filesystem finds counts only if the directory spells it just so. A new name
//! that would be taken for another is stored escaped; all others are stored as they are.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;

use rustix::io::Result;

use super::places::Directory;
use super::{Handle, sys};
use crate::Metadata;
use crate::files::escaped::{escape, unescape};

impl Directory {
    /// How `name` is stored here, with the file's attributes.
    pub(super) fn find(&self, name: &OsStr) -> Result<Option<(OsString, Metadata)>> {
        let plain = sys::stat_at(self.fd.as_fd(), name)?.filter(|_| unescape(name).is_none());
        if let Some(metadata) = plain
            && self.spells(name)?
        {
            return Ok(Some((name.into(), metadata)));
        }
        let escaped = escape(name);
        Ok(sys::stat_at(self.fd.as_fd(), &escaped)?.map(|metadata| (escaped, metadata)))
    }

    /// How `name` is or is to be stored here, with the attributes of the file that has it.
    pub(super) fn slot(&self, name: &OsStr) -> Result<(OsString, Option<Metadata>)> {
        if let Some((stored, metadata)) = self.find(name)? {
            return Ok((stored, Some(metadata)));
        }
        let is_unfit = unescape(name).is_some() || sys::ONLY_UTF8_NAMES && name.to_str().is_none();
        let collides = is_unfit || sys::stat_at(self.fd.as_fd(), name)?.is_some();
        Ok((if collides { escape(name) } else { name.into() }, None))
    }

    pub(super) fn note_name(&self, stored: &OsStr, is_there: bool) {
        let mut spellings = self.known.spellings.lock();
        match is_there {
            true => spellings.insert(stored.into()),
            false => spellings.remove(stored),
        };
    }

    fn spells(&self, name: &OsStr) -> Result<bool> {
        let mut spellings = self.known.spellings.lock();
        if !spellings.contains(name) {
            let mut listed = HashSet::new();
            sys::list(self.fd.as_fd(), &mut |name| listed.extend([name.to_owned()]))?;
            *spellings = listed;
        }
        Ok(spellings.contains(name))
    }
}

impl Handle {
    /// Whether this directory has, or would have to store, `name` in an escaped form.
    pub fn escapes(&self, name: &OsStr) -> Result<bool> {
        Ok(self.directory()?.slot(name)?.0 != name)
    }
}
