//! A file's attributes, plain and extended.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use parking_lot::Mutex;
use plyfs_overlay::{
    AttributeChange, Metadata, NewTime, NodeId, Result, XattrMode, granted_to_root, is_real_root,
};
use rustix::io::Errno;

use super::{Client, Handlers};
use crate::protocol::{Bytes, Reply, Request};

/// The file and the thread of root's latest removal of a capability.
///
/// An empty `SETATTR` is all that `fallocate` and `chown(-1, -1)` send to have setuid and setgid
/// cleared. But one also follows such a removal before a write, and then root keeps the bits.
pub(super) type CapabilityRemoval = Mutex<Option<(NodeId, u32)>>;

impl Handlers {
    pub(super) fn attributes(&self, id: NodeId, metadata: Metadata) -> Reply {
        self.client.kernel_cache().inspect(|cache| cache.settle(id));
        Reply::Attributes(self.entry(id, 0, metadata))
    }

    pub(super) fn set_attributes(
        &self,
        request: &Request,
        mut change: AttributeChange,
    ) -> Result<Reply> {
        let &Request { node, thread, caller, .. } = request;
        if change == AttributeChange::default() && self.portable().is_none() {
            let removal = self.capability_removal.lock().take_if(|last| *last == (node, thread));
            change.drop_privileges = removal.is_none();
        }
        Ok(self.attributes(node, self.overlay.set_attributes(node, &change, &caller)?))
    }

    /// Under `writeback` the kernel sends its times after an `unlink`, for the ctime's sake.
    pub(super) fn is_idle_writeback(&self, id: NodeId, change: &AttributeChange) -> Result<bool> {
        if !self.writeback {
            return Ok(false);
        }
        let mut idle = AttributeChange::default();
        idle.mtime = Some(NewTime::At(self.overlay.metadata(id)?.mtime));
        Ok(*change == idle)
    }

    /// Only asked where the kernel checks no permissions. Whoever gets here has root's rights.
    pub(super) fn access(&self, id: NodeId, mask: u32) -> Result<()> {
        let refused = mask & 0o7 & !granted_to_root(&self.overlay.metadata(id)?);
        if refused == 0 { Ok(()) } else { Err(Errno::ACCESS.into()) }
    }

    pub(super) fn get_xattr(&self, id: NodeId, name: &OsStr, room: u32) -> Result<Reply> {
        sized(self.overlay.xattr(id, name)?.ok_or(Errno::NODATA)?, room)
    }

    pub(super) fn list_xattrs(&self, request: &Request, room: u32) -> Result<Reply> {
        let names = self.overlay.xattr_names(request.node, &request.caller)?;
        sized(
            names.iter().flat_map(|name| name.as_bytes().iter().chain(&[0])).copied().collect(),
            room,
        )
    }

    pub(super) fn set_xattr(
        &self,
        request: &Request,
        name: &OsStr,
        value: &[u8],
        flags: u32,
    ) -> Result<()> {
        let modes = [XattrMode::Set, XattrMode::Create, XattrMode::Replace];
        let mode = *modes.get(flags as usize).ok_or(Errno::INVAL)?;
        self.overlay.set_xattr(request.node, name, value, mode, &request.caller)
    }

    pub(super) fn remove_xattr(&self, request: &Request, name: &OsStr) -> Result<()> {
        // The root of a user namespace is not root to this machine's kernel.
        let is_root = || matches!(self.client, Client::Guest { .. }) || is_real_root();
        if name == "security.capability" && request.caller.uid == 0 && is_root() {
            *self.capability_removal.lock() = Some((request.node, request.thread));
        }
        self.overlay.remove_xattr(request.node, name)
    }
}

/// A client that gives no room asks for the size.
fn sized(value: Vec<u8>, room: u32) -> Result<Reply> {
    match room as usize {
        0 => Ok(Reply::Size(value.len() as u32)),
        room if room < value.len() => Err(Errno::RANGE.into()),
        _ => Ok(Reply::Bytes(Bytes(value))),
    }
}
