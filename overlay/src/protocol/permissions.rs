//! POSIX's rules of who may do what, for a client whose kernel does not apply them.

use rustix::io::{Errno, Result};

use crate::caller::{SETGID, SETUID};
use crate::{AttributeChange, Caller, FileKind, Metadata, NewTime};

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const EXECUTE: u32 = 1;
pub(crate) const STICKY: u32 = 0o1000;

pub(crate) struct Rights<'a> {
    pub(crate) caller: Caller,
    pub(crate) further_groups: &'a [u32],
    pub(crate) is_root: bool,
}

impl Rights<'_> {
    fn is_in(&self, group: u32) -> bool {
        self.is_root || self.caller.gid == group || self.further_groups.contains(&group)
    }

    pub(crate) fn own(&self, file: &Metadata) -> Result<()> {
        require(self.is_root || self.caller.uid == file.uid, Errno::PERM)
    }

    pub(crate) fn access(&self, file: &Metadata, wanted: u32) -> Result<()> {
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
    pub(crate) fn remove(&self, dir: &Metadata, file: &Metadata) -> Result<()> {
        match dir.permissions & STICKY {
            0 => Ok(()),
            _ => self.own(dir).or(self.own(file)),
        }
    }

    pub(crate) fn write_xattr(&self, file: &Metadata) -> Result<()> {
        if file.kind == FileKind::Directory && file.permissions & STICKY != 0 {
            self.own(file)?;
        }
        self.access(file, WRITE)
    }

    /// Also takes setgid out of a mode for which the caller lacks the group.
    pub(crate) fn change(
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
