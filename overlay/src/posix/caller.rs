//! Who asks for a change, and the setuid and setgid bits that it costs the file.

use plyfs_layer_index::Metadata;

use crate::sys;

pub(crate) const SETUID: u32 = 0o4000;
pub(crate) const SETGID: u32 = 0o2000;
const GROUP_EXECUTE: u32 = 0o010;

/// The process that a request comes from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Caller {
    /// Its filesystem user id.
    pub uid: u32,
    /// Its filesystem group id.
    pub gid: u32,
    /// Its id on this host, if it runs here. With it, its further groups are taken into account.
    pub pid: Option<u32>,
}

impl Caller {
    /// A caller of whom only the ids are known.
    pub fn new(uid: u32, gid: u32) -> Self {
        Self { uid, gid, pid: None }
    }

    pub(crate) fn may_keep_setgid(&self, group: u32) -> bool {
        let asked = || self.pid.and_then(|pid| sys::may_keep_setgid(pid, self.uid, group));
        self.gid == group || asked().unwrap_or(self.uid == 0)
    }

    /// The permissions that `file` keeps when this caller changes its data or its owner.
    pub(crate) fn without_privileges(&self, file: &Metadata) -> u32 {
        // Without the group's execute bit, setgid grants nothing, and a member may leave it.
        let harmless = || file.permissions & GROUP_EXECUTE == 0 && self.may_keep_setgid(file.gid);
        match file.permissions & SETGID == 0 || harmless() {
            true => file.permissions & !SETUID,
            false => file.permissions & !(SETUID | SETGID),
        }
    }
}
