//! POSIX's rules of who may do what, for a client whose kernel does not apply them.

use plyfs_layer_index::{FileKind, Metadata};
use rustix::io::{Errno, Result};

use super::caller::{Caller, SETGID, SETUID};
use crate::sys::NewTime;

/// The right to read.
pub const READ: u32 = 4;
/// The right to write.
pub const WRITE: u32 = 2;
/// The right to run a file, or to search a directory.
pub const EXECUTE: u32 = 1;
pub(crate) const STICKY: u32 = 0o1000;

/// What one caller may do.
pub struct Rights<'a> {
    /// Who asks.
    pub caller: Caller,
    /// The groups that they are in beside their main one.
    pub further_groups: &'a [u32],
    /// Whether modes and owners do not bind them.
    pub is_root: bool,
}

impl Rights<'_> {
    fn is_in(&self, group: u32) -> bool {
        self.is_root || self.caller.gid == group || self.further_groups.contains(&group)
    }

    /// Fails unless the caller may act as the owner of `file`.
    pub fn own(&self, file: &Metadata) -> Result<()> {
        require(self.is_root || self.caller.uid == file.uid, Errno::PERM)
    }

    /// Fails unless the mode of `file` grants all the `wanted` rights.
    pub fn access(&self, file: &Metadata, wanted: u32) -> Result<()> {
        let granted = if self.is_root {
            granted_to_root(file)
        } else if self.caller.uid == file.uid {
            file.permissions >> 6
        } else if self.is_in(file.gid) {
            file.permissions >> 3
        } else {
            file.permissions
        };
        require(wanted & !granted == 0, Errno::ACCESS)
    }

    /// Whether `file` may lose its name in `dir`, which may be written.
    pub fn remove(&self, dir: &Metadata, file: &Metadata) -> Result<()> {
        match dir.permissions & STICKY {
            0 => Ok(()),
            _ => self.own(dir).or(self.own(file)),
        }
    }

    /// Fails unless the caller may change the user attributes of `file`.
    pub fn write_xattr(&self, file: &Metadata) -> Result<()> {
        if file.kind == FileKind::Directory && file.permissions & STICKY != 0 {
            self.own(file)?;
        }
        self.access(file, WRITE)
    }

    /// Fails unless `change` is allowed. Takes setgid out of a mode for which the caller lacks the group.
    pub fn change(
        &self,
        file: &Metadata,
        change: &mut AttributeChange,
        is_open: bool,
    ) -> Result<()> {
        let may_write = if is_open { Ok(()) } else { self.access(file, WRITE) };
        if let Some(uid) = change.uid {
            self.own(file).and(require(self.is_root || uid == file.uid, Errno::PERM))?;
        }
        if let Some(gid) = change.gid {
            self.own(file).and(require(gid == file.gid || self.is_in(gid), Errno::PERM))?;
        }
        if let Some(mode) = change.permissions.as_mut() {
            // The client clears these bits before a write, in the writer's name.
            let (old, new) = (file.permissions & 0o7777, *mode & 0o7777);
            let disarms = new != old && new & !old == 0 && (old ^ new) & !(SETUID | SETGID) == 0;
            if !(disarms && file.kind == FileKind::File && may_write.is_ok()) {
                self.own(file)?;
            }
            if !self.is_in(change.gid.unwrap_or(file.gid)) {
                *mode &= !SETGID;
            }
        }
        // A client may leave setgid on a file that its group cannot run, whoever truncates it.
        change.drop_privileges |=
            change.size.is_some() && change.permissions.is_none() && !self.is_in(file.gid);
        match (change.size, change.atime, change.mtime) {
            (Some(_), None, None | Some(NewTime::Now)) => may_write,
            (Some(_), ..) => may_write.and(self.own(file)),
            (None, None, None) => Ok(()),
            (None, Some(NewTime::Now), Some(NewTime::Now)) => self.own(file).or(may_write),
            _ => self.own(file),
        }
    }
}

/// Root may do anything but run a file that nobody may.
pub fn granted_to_root(file: &Metadata) -> u32 {
    let runs = file.kind == FileKind::Directory || file.permissions & 0o111 != 0;
    READ | WRITE | u32::from(runs)
}

fn require(holds: bool, otherwise: Errno) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// The attributes to change; `None` leaves one as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AttributeChange {
    /// The permission bits.
    pub permissions: Option<u32>,
    /// The owner.
    pub uid: Option<u32>,
    /// The group.
    pub gid: Option<u32>,
    /// The length of a regular file.
    pub size: Option<u64>,
    /// The time of the last read.
    pub atime: Option<NewTime>,
    /// The time of the last change of the contents.
    pub mtime: Option<NewTime>,
    /// Clear setuid and setgid, as a change of owner does, and a truncation without privilege.
    pub drop_privileges: bool,
}
