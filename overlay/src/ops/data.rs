//! The contents of regular files.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use plyfs_host::{Access, Contents, Handle, Object};
use plyfs_layer_index::Result;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::copy_up::{Need, Writer};
use crate::inode::{Node, NodeId};
use crate::overlay::Overlay;
use crate::posix::{CAPABILITY, Caller, SETGID, SETUID};
use crate::sys;
use crate::tree::{Stale, require_file};

/// What to look for in a sparse file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seek {
    /// The next data.
    Data,
    /// The next hole.
    Hole,
}

impl Overlay {
    /// Fills `buffer` from `offset` on. It stays short only at the end of the file.
    pub fn read(&self, id: NodeId, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let (_request, node) = self.start_read(id)?;
        let count = self.contents_for_client(&node)?.read_at(buffer, offset)?;
        self.tree.check_after_read(&node).map(|()| count)
    }

    /// Like [`read`](Self::read), into memory that is no slice. `read` is lent a descriptor, an
    /// offset in it and the range of the `length` bytes that is still empty, and returns how much of
    /// that it filled.
    pub fn read_with(
        &self,
        id: NodeId,
        offset: u64,
        length: usize,
        read: impl FnMut(BorrowedFd<'_>, u64, Range<usize>) -> io::Result<usize>,
    ) -> Result<usize> {
        let (_request, node) = self.start_read(id)?;
        let count = self.contents_for_client(&node)?.read_with(offset, length, read)?;
        self.tree.check_after_read(&node).map(|()| count)
    }

    /// Whether the client may have pages of the file in its cache.
    pub fn may_be_cached(&self, id: NodeId) -> bool {
        self.tree.inodes.get(id).is_ok_and(|node| node.data_is_out.load(SeqCst))
    }

    /// Writes `data` at `offset` and returns how much of it fitted. A write by `unprivileged`
    /// clears the setuid and setgid bits.
    pub fn write(
        &self,
        id: NodeId,
        offset: u64,
        data: &[u8],
        unprivileged: Option<&Caller>,
    ) -> Result<usize> {
        self.write_with(id, unprivileged, |file| {
            Ok(rustix::io::retry_on_intr(|| rustix::io::pwrite(file, data, offset))?)
        })
    }

    /// Like [`write`](Self::write), from memory that is no slice: `write` is lent the file.
    pub fn write_with(
        &self,
        id: NodeId,
        unprivileged: Option<&Caller>,
        write: impl FnOnce(BorrowedFd<'_>) -> io::Result<usize>,
    ) -> Result<usize> {
        let (_request, node) = self.start_write(id)?;
        self.change(|writer| {
            let file = writer.writable(&node)?;
            let write = || Ok(write(file.as_fd())?);
            let Some(caller) = unprivileged else {
                return writer.keeping_privileges(&node, &file, write);
            };
            if writer.has_setid(&node, &file)? && writer.drop_privileges(&node, &file, caller)? {
                self.tree.report(&node, Stale::Attributes);
            }
            write()
        })
    }

    /// Linux's `fallocate`, with its `mode` flags.
    pub fn allocate(&self, id: NodeId, offset: u64, length: u64, mode: u32) -> Result<()> {
        let (_request, node) = self.start_write(id)?;
        self.change(|writer| Ok(sys::allocate(&*writer.writable(&node)?, mode, offset, length)?))
    }

    /// The first data or hole at or after `offset`.
    pub fn seek(&self, id: NodeId, offset: u64, what: Seek) -> Result<u64> {
        let _request = self.tree.freezer.start_read();
        let contents = self.tree.contents(&self.tree.inodes.get(id)?)?;
        Ok(match what {
            Seek::Data => contents.next_data(offset)?,
            Seek::Hole => contents.next_hole(offset)?,
        })
    }

    /// Copies up to `length` bytes from one file and offset to another, sharing blocks where the
    /// filesystem can. Fails with `EXDEV` where the client has to read and write instead.
    pub fn copy_range(
        &self,
        from: (NodeId, u64),
        to: (NodeId, u64),
        length: usize,
    ) -> Result<usize> {
        let (_request, source) = self.start_write(from.0)?;
        let target = self.tree.inodes.get(to.0)?;
        self.change(|writer| {
            // The target first: the source may be the same file.
            let target = writer.writable(&target)?;
            let source = self.contents_for_client(&source)?;
            let (source, offset, length) = source.locate(from.1, length)?;
            match sys::copy_range(source, offset, &target, to.1, length) {
                Err(Errno::NOSYS | Errno::NOTSUP) => Err(Errno::XDEV.into()),
                other => Ok(other?),
            }
        })
    }

    pub(super) fn contents_for_client(&self, node: &Arc<Node>) -> Result<Contents> {
        node.data_is_out.store(true, SeqCst);
        let lower = node.visible_lower();
        lower.map_or(Ok(()), |lower| self.recorder.note_read(&lower))?;
        self.tree.contents(node)
    }
}

impl Writer<'_> {
    fn has_setid(&self, node: &Node, file: &Handle) -> Result<bool> {
        if node.upper_file().no_setid {
            return Ok(false);
        }
        let _copying = node.copying.lock();
        let has_setid = self.upper.node_metadata(node, file)?.permissions & (SETUID | SETGID) != 0;
        node.edit_upper_file(|file| file.no_setid = !has_setid);
        Ok(has_setid)
    }

    /// A mapping's pages reach the file without costing it anything, but the server's own write
    /// clears its capabilities and, without real root, its setuid and setgid bits.
    fn keeping_privileges<T>(
        &self,
        node: &Node,
        file: &Handle,
        write: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (object, bare) = (Object::Open(file), node.upper_file().bare);
        let loses_setid = !self.tree.policy.real_root && self.has_setid(node, file)?;
        let read = || -> Result<_> {
            let permissions = loses_setid.then(|| self.upper.metadata(file)).transpose()?;
            let permissions = permissions.map(|real| real.permissions);
            let capability = if bare { None } else { object.xattr(CAPABILITY.as_ref())? };
            Ok((permissions.filter(|bits| bits & (SETUID | SETGID) != 0), capability))
        };
        if read()? == (None, None) {
            return write();
        }
        // So that no change of mode or attribute comes between reading them and putting them back.
        let _copying = node.copying.lock();
        let ((permissions, capability), written) = (read()?, write()?);
        if let Some(capability) = capability {
            match object.set_xattr(CAPABILITY.as_ref(), &capability, XattrFlags::empty()) {
                Err(Errno::PERM) => tracing::warn!("a write has cost a file its capabilities"),
                other => other?,
            }
        }
        permissions.map_or(Ok(()), |permissions| self.upper.set_permissions(file, permissions))?;
        Ok(written)
    }

    pub(crate) fn writable(&self, node: &Arc<Node>) -> Result<Arc<Handle>> {
        require_file(node)?;
        self.tree.permit_write(node)?;
        self.copy_up(node, Need::Data)?;
        self.tree.upper_handle(node, Access::Write)
    }
}
