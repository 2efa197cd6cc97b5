//! Showing other owners than the layers hold, also inside ACLs and file capabilities.

use std::ffi::OsStr;

use crate::posix::{CAPABILITY, acl};
use crate::sys::OVERFLOW_ID;

/// A run of ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdRange {
    /// The first id as the layers hold it.
    pub stored: u32,
    /// The first id as programs see it.
    pub shown: u32,
    /// How many there are.
    pub length: u32,
}

/// How user or group ids differ between the layers and the merged view. By default they do not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IdMap {
    /// If there are any, an id outside them becomes 65534.
    pub ranges: Vec<IdRange>,
    /// Show every file as this owner's.
    pub squash: Option<u32>,
}

impl IdMap {
    /// Whether every id stays as it is.
    pub fn is_identity(&self) -> bool {
        self.ranges.is_empty() && self.squash.is_none()
    }

    pub(crate) fn shown_owner(&self, stored: u32) -> u32 {
        self.squash.unwrap_or_else(|| self.shown(stored))
    }

    pub(crate) fn stored(&self, shown: u32) -> u32 {
        self.translate(shown, |range| (range.shown, range.stored))
    }

    fn shown(&self, stored: u32) -> u32 {
        self.translate(stored, |range| (range.stored, range.shown))
    }

    fn translate(&self, id: u32, ends: impl Fn(&IdRange) -> (u32, u32)) -> u32 {
        let translated = self.ranges.iter().find_map(|range| {
            let (from, to) = ends(range);
            to.checked_add(id.checked_sub(from).filter(|&offset| offset < range.length)?)
        });
        translated.unwrap_or(if self.ranges.is_empty() { id } else { OVERFLOW_ID })
    }
}

pub(crate) struct Ids {
    pub(crate) users: IdMap,
    pub(crate) groups: IdMap,
}

impl Ids {
    pub(crate) fn shown_xattr(&self, name: &OsStr, value: Vec<u8>) -> Vec<u8> {
        self.translate_xattr(name, value, IdMap::shown)
    }

    pub(crate) fn stored_xattr(&self, name: &OsStr, value: Vec<u8>) -> Vec<u8> {
        self.translate_xattr(name, value, IdMap::stored)
    }

    fn translate_xattr(
        &self,
        name: &OsStr,
        mut value: Vec<u8>,
        map: fn(&IdMap, u32) -> u32,
    ) -> Vec<u8> {
        if acl::is_acl(name) {
            acl::translate(&mut value, |uid| map(&self.users, uid), |gid| map(&self.groups, gid));
        } else if name == CAPABILITY && !self.users.ranges.is_empty() {
            translate_capability(&mut value, |root| map(&self.users, root));
        }
        value
    }
}

/// A capability holds for one namespace's root: version 2 means id 0, and version 3 names the id.
fn translate_capability(value: &mut Vec<u8>, map: impl Fn(u32) -> u32) {
    const VERSION_AT: usize = 3;
    const VERSION_2_SIZE: usize = 20;
    let root = match value.split_at_checked(VERSION_2_SIZE) {
        Some((sets, [])) if sets[VERSION_AT] == 2 => 0,
        Some((sets, &[a, b, c, d])) if sets[VERSION_AT] == 3 => u32::from_le_bytes([a, b, c, d]),
        _ => return,
    };
    let root = map(root);
    value.truncate(VERSION_2_SIZE);
    value[VERSION_AT] = if root == 0 { 2 } else { 3 };
    if root != 0 {
        value.extend(root.to_le_bytes());
    }
}
