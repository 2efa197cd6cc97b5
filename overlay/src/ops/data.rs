//! The contents of regular files.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLockReadGuard;
use plyfs_layer_index::host::{Access, Contents, Handle, Object};
use plyfs_layer_index::{FileKind, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::copy_up::Need;
use crate::inode::{Node, NodeId};
use crate::overlay::{Overlay, Stale};
use crate::posix::{CAPABILITY, Caller, SETGID, SETUID};
use crate::sys;
use crate::tree::require_file;
use crate::upper::Upper;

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
        let _admitted = self.gate.admit();
        let node = self.nodes.get(id)?;
        let count = self.contents_for_client(&node)?.read_at(buffer, offset)?;
        self.check_after_read(&node).map(|()| count)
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
        let _admitted = self.gate.admit();
        let node = self.nodes.get(id)?;
        let count = self.contents_for_client(&node)?.read_with(offset, length, read)?;
        self.check_after_read(&node).map(|()| count)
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
        let _admitted = self.gate.admit_change();
        let node = self.nodes.get(id)?;
        self.change(|upper| {
            let file = self.writable(upper, &node)?;
            let write = || Ok(write(file.as_fd())?);
            let Some(caller) = unprivileged else {
                return self.keeping_privileges(upper, &node, &file, write);
            };
            if self.has_setid(upper, &node, &file)?
                && self.drop_privileges(upper, &node, &file, caller)?
            {
                self.report(&node, Stale::Attributes);
            }
            write()
        })
    }

    fn has_setid(&self, upper: &Upper, node: &Node, file: &Handle) -> Result<bool> {
        if node.state().no_setid {
            return Ok(false);
        }
        let _copying = node.copying.lock();
        let has_setid =
            self.upper_metadata(upper, node, file)?.permissions & (SETUID | SETGID) != 0;
        node.state().no_setid = !has_setid;
        Ok(has_setid)
    }

    /// A mapping's pages reach the file without costing it anything, but the server's own write
    /// clears its capabilities and, without real root, its setuid and setgid bits.
    fn keeping_privileges<T>(
        &self,
        upper: &Upper,
        node: &Node,
        file: &Handle,
        write: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (object, bare) = (Object::Open(file), node.state().bare);
        let loses_setid = !self.policy.real_root && self.has_setid(upper, node, file)?;
        let read = || -> Result<_> {
            let permissions = loses_setid.then(|| upper.metadata(file)).transpose()?;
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
        permissions.map_or(Ok(()), |permissions| upper.set_permissions(file, permissions))?;
        Ok(written)
    }

    /// Linux's `fallocate`, with its `mode` flags.
    pub fn allocate(&self, id: NodeId, offset: u64, length: u64, mode: u32) -> Result<()> {
        let _admitted = self.gate.admit_change();
        let node = self.nodes.get(id)?;
        self.change(|upper| {
            Ok(sys::allocate(&*self.writable(upper, &node)?, mode, offset, length)?)
        })
    }

    /// The first data or hole at or after `offset`.
    pub fn seek(&self, id: NodeId, offset: u64, what: Seek) -> Result<u64> {
        let _admitted = self.gate.admit();
        let contents = self.contents(&self.nodes.get(id)?)?;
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
        let _admitted = self.gate.admit_change();
        let (source, target) = (self.nodes.get(from.0)?, self.nodes.get(to.0)?);
        self.change(|upper| {
            // The target first: the source may be the same file.
            let target = self.writable(upper, &target)?;
            let source = self.contents_for_client(&source)?;
            let (source, offset, length) = source.locate(from.1, length);
            match sys::copy_range(source, offset, &target, to.1, length) {
                Err(Errno::NOSYS | Errno::NOTSUP) => Err(Errno::XDEV.into()),
                other => Ok(other?),
            }
        })
    }

    /// Waits until a file or directory is on the disk: with `data_only`, what reading it needs.
    pub fn sync(&self, id: NodeId, data_only: bool) -> Result<()> {
        let mut admitted = self.gate.admit();
        let node = self.nodes.get(id)?;
        let Some(upper) =
            self.upper.as_ref().filter(|upper| upper.is_durable() && node.has_upper())
        else {
            return Ok(());
        };
        if node.is_dir() {
            self.order_arrivals(upper, &node)?;
        }
        if matches!(node.kind, FileKind::File | FileKind::Directory) {
            let file = self.upper_handle(&node, Access::Read)?;
            // It may take long, and every read would queue behind a job that waits for it.
            let synced = RwLockReadGuard::unlocked(&mut admitted, || file.sync(data_only));
            synced.map_err(|errno| upper.explain(errno.into()))?;
        }
        self.sync_copied_names(upper, &node)
    }

    /// To the program these names were always there, so it will not sync their directories.
    fn sync_copied_names(&self, upper: &Upper, node: &Arc<Node>) -> Result<()> {
        for dir in node.lineage().skip(1) {
            let directory = dir.directory()?;
            if !directory.unsynced.load(Relaxed) {
                continue;
            }
            // Locked, so that the flag falls only once every copy that raised it is safe.
            self.reading(&dir, |locked| {
                locked.sync(upper)?;
                directory.unsynced.store(false, Relaxed);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn contents_for_client(&self, node: &Arc<Node>) -> Result<Contents> {
        let lower = node.state().visible_lower();
        lower.map_or(Ok(()), |lower| self.note_read(&lower))?;
        self.contents(node)
    }

    pub(crate) fn writable(&self, upper: &Upper, node: &Arc<Node>) -> Result<Arc<Handle>> {
        require_file(node)?;
        self.permit_write(node)?;
        self.copy_up(upper, node, Need::Data)?;
        self.upper_handle(node, Access::Write)
    }
}
