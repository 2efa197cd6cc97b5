//! Names on a filesystem that may ignore case and Unicode form, as APFS does.
//!
//! A name that such a filesystem finds counts only if the directory spells it just so. A new name
//! that would be taken for another is stored escaped; all others are stored as they are.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use rustix::io::Result;

use super::places::Directory;
use super::{Handle, sys};
use crate::Metadata;
use crate::host::{ESCAPED, is_plain_name};

pub(super) fn escape(name: &OsStr) -> OsString {
    let mut stored = ESCAPED.to_vec();
    for &byte in name.as_bytes() {
        match byte {
            b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-' => stored.push(byte),
            _ => stored.extend(format!("%{byte:02x}").bytes()),
        }
    }
    OsString::from_vec(stored)
}

/// The name that `stored` stands for, if it is just what [`escape`] gives.
pub(super) fn unescape(stored: &OsStr) -> Option<OsString> {
    let mut pieces = stored.as_bytes().strip_prefix(ESCAPED)?.split(|&byte| byte == b'%');
    let mut name = pieces.next()?.to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        name.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?);
        name.extend(rest);
    }
    Some(OsString::from_vec(name)).filter(|name| is_plain_name(name) && escape(name) == stored)
}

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
