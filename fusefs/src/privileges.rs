//! What an empty `SETATTR` means.
//!
//! It is all that `fallocate` and `chown(-1, -1)` send to have setuid and setgid cleared. But it
//! also follows the removal of a file's capability before a write, and then root keeps the bits.

use std::ffi::OsStr;

use parking_lot::Mutex;
use plyfs_overlay::{Caller, NodeId, is_real_root};

#[derive(Default)]
pub(crate) struct Privileges {
    /// The file and the thread of root's latest removal of a capability.
    removal: Mutex<Option<(NodeId, Option<u32>)>>,
}

impl Privileges {
    pub(crate) fn note_removal(&self, id: NodeId, name: &OsStr, caller: &Caller) {
        if name == "security.capability" && caller.uid == 0 && is_real_root() {
            *self.removal.lock() = Some((id, caller.pid));
        }
    }

    pub(crate) fn empty_change_drops_bits(&self, id: NodeId, caller: &Caller) -> bool {
        self.removal.lock().take_if(|removal| *removal == (id, caller.pid)).is_none()
    }
}
