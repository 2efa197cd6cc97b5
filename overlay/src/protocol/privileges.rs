//! What an empty `SETATTR` means.
//!
//! It is all that `fallocate` and `chown(-1, -1)` send to have setuid and setgid cleared. But it
//! also follows the removal of a file's capability before a write, and then root keeps the bits.

use std::ffi::OsStr;

use parking_lot::Mutex;

use crate::NodeId;

#[derive(Default)]
pub struct Privileges {
    /// The file and the thread of root's latest removal of a capability.
    removal: Mutex<Option<(NodeId, u32)>>,
}

impl Privileges {
    /// Only for a caller who is root to the client's kernel.
    pub fn note_removal(&self, id: NodeId, name: &OsStr, thread: u32) {
        if name == "security.capability" {
            *self.removal.lock() = Some((id, thread));
        }
    }

    pub fn empty_change_drops_bits(&self, id: NodeId, thread: u32) -> bool {
        self.removal.lock().take_if(|removal| *removal == (id, thread)).is_none()
    }
}
