//! POSIX ACLs in the form that extended attributes hold them.

use std::ffi::OsStr;

use plyfs_layer_index::Result;
use rustix::io::Errno;

pub(crate) const ACCESS: &str = "system.posix_acl_access";
pub(crate) const DEFAULT: &str = "system.posix_acl_default";

const HEADER: [u8; 4] = 2_u32.to_le_bytes();
const ENTRY_SIZE: usize = 8;

const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

/// Whom an entry names.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Named {
    User(u32),
    Group(u32),
}

/// The access ACL and the permissions of a file that is created with `permissions` under the
/// `default` ACL: for the owner, the group class and others, each gets what both allow.
pub(crate) fn inherit(default: &[u8], mut permissions: u32) -> Result<(Vec<u8>, u32)> {
    let mut access = default.to_vec();
    let (header, entries) = access.split_at_mut_checked(HEADER.len()).ok_or(Errno::INVAL)?;
    if header != HEADER || entries.len() % ENTRY_SIZE != 0 {
        return Err(Errno::INVAL.into());
    }
    let has_mask = entries.chunks(ENTRY_SIZE).any(|entry| tag(entry) == MASK);
    for entry in entries.chunks_mut(ENTRY_SIZE) {
        let shift = match tag(entry) {
            OWNER => 6,
            MASK => 3,
            GROUP if !has_mask => 3,
            OTHERS => 0,
            _ => continue,
        };
        entry[2] &= (permissions >> shift) as u8 & 7;
        permissions = permissions & !(7 << shift) | u32::from(entry[2]) << shift;
    }
    Ok((access, permissions))
}

pub(crate) fn is_acl(name: &OsStr) -> bool {
    name == ACCESS || name == DEFAULT
}

/// Replaces the ids of named users and groups.
pub(crate) fn translate(acl: &mut [u8], user: impl Fn(u32) -> u32, group: impl Fn(u32) -> u32) {
    for entry in entries(acl) {
        let id = match named(entry) {
            Some(Named::User(id)) => user(id),
            Some(Named::Group(id)) => group(id),
            None => continue,
        };
        entry[4..].copy_from_slice(&id.to_le_bytes());
    }
}

/// Makes the owner's entry say what `permissions` say.
pub(crate) fn set_owner_entry(acl: &mut [u8], permissions: u32) {
    for entry in entries(acl).filter(|entry| tag(entry) == OWNER) {
        entry[2] = (permissions >> 6) as u8 & 7;
    }
}

/// What `acl`, on a file of `file_group`, grants a user who is not its owner.
pub(crate) fn granted(acl: &[u8], file_group: u32, uid: u32, groups: &[u32]) -> u32 {
    let bits = |applies: &dyn Fn(&[u8]) -> bool| {
        let matching = read_entries(acl).filter(|entry| applies(entry));
        matching.map(|entry| u32::from(entry[2] & 7)).reduce(|all, bits| all | bits)
    };
    let is_member = |entry: &[u8]| match named(entry) {
        Some(Named::Group(gid)) => groups.contains(&gid),
        _ => tag(entry) == GROUP && groups.contains(&file_group),
    };
    match bits(&|entry| named(entry) == Some(Named::User(uid))).or_else(|| bits(&is_member)) {
        Some(granted) => granted & bits(&|entry| tag(entry) == MASK).unwrap_or(7),
        None => bits(&|entry| tag(entry) == OTHERS).unwrap_or(0),
    }
}

/// `acl` with only those named entries that are `wanted`.
pub(crate) fn keeping(acl: &[u8], wanted: impl Fn(Named) -> bool) -> Vec<u8> {
    let kept = read_entries(acl).filter(|entry| named(entry).is_none_or(&wanted));
    HEADER.iter().chain(kept.flatten()).copied().collect()
}

/// `acl` with the `wanted` named entries of `other`. One without a mask is meant to name nobody.
pub(crate) fn adding(acl: Vec<u8>, other: &[u8], wanted: impl Fn(Named) -> bool) -> Vec<u8> {
    if !read_entries(&acl).any(|entry| tag(entry) == MASK) {
        return acl;
    }
    let added = read_entries(other).filter(|entry| named(entry).is_some_and(&wanted));
    let mut all: Vec<_> = read_entries(&acl).chain(added).collect();
    all.sort_by_key(|entry| (tag(entry), named(entry)));
    HEADER.iter().chain(all.into_iter().flatten()).copied().collect()
}

fn read_entries(acl: &[u8]) -> impl Iterator<Item = &[u8]> {
    acl.get(HEADER.len()..).unwrap_or_default().chunks_exact(ENTRY_SIZE)
}

fn named(entry: &[u8]) -> Option<Named> {
    let id = u32::from_le_bytes([entry[4], entry[5], entry[6], entry[7]]);
    match tag(entry) {
        NAMED_USER => Some(Named::User(id)),
        NAMED_GROUP => Some(Named::Group(id)),
        _ => None,
    }
}

fn entries(acl: &mut [u8]) -> impl Iterator<Item = &mut [u8]> {
    acl.get_mut(HEADER.len()..).unwrap_or_default().chunks_exact_mut(ENTRY_SIZE)
}

fn tag(entry: &[u8]) -> u16 {
    u16::from_le_bytes([entry[0], entry[1]])
}
