//! The requests that hand out nodes. The guest must get each one that is counted as its own.

use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{
    Attr, CreateIn, Dirent, EntryOut, LinkIn, MkdirIn, MknodIn, OpenOut, ReadIn,
};
use plyfs_overlay::protocol::new_file;
use plyfs_overlay::{Device, Error, FileKind, Found, Metadata, NodeId, Result};
use rustix::io::Errno;
use vm_memory::ByteValued;

use super::Adapter;
use super::message::{Reply, Request, op};

impl Adapter {
    pub(super) fn lookup(&self, request: &mut Request<'_>) -> Result<Reply> {
        request.require_room(size_of::<EntryOut>())?;
        let found = self.overlay.lookup(request.node(), &request.text()?)?;
        if let Some(found) = found {
            self.require_spare_nodes(0).inspect_err(|_| self.overlay.forget(found.id, 1))?;
        }
        Ok(Reply::of(self.entry(found)))
    }

    pub(super) fn make(&self, request: &mut Request<'_>) -> Result<Reply> {
        request.require_room(size_of::<EntryOut>())?;
        self.require_spare_nodes(1)?;
        let (parent, caller) = (request.node(), request.caller());
        let found = match request.header.opcode {
            op::MKNOD => {
                let MknodIn { mode, rdev, umask, .. } = request.take()?;
                let kind = FileKind::from_mode(mode).filter(|&kind| kind != FileKind::Symlink);
                let mut file = new_file(kind.ok_or(Errno::INVAL)?, mode, umask);
                file.rdev = Device::from_packed(rdev);
                self.overlay.create(parent, &request.text()?, &file, &caller)
            }
            op::MKDIR => {
                let MkdirIn { mode, umask } = request.take()?;
                let file = new_file(FileKind::Directory, mode, umask);
                self.overlay.create(parent, &request.text()?, &file, &caller)
            }
            op::SYMLINK => {
                let (name, target) = (request.text()?, request.text()?);
                let mut file = new_file(FileKind::Symlink, 0o777, 0);
                file.target = &target;
                self.overlay.create(parent, &name, &file, &caller)
            }
            _ => {
                let LinkIn { oldnodeid } = request.take()?;
                self.overlay.link(NodeId(oldnodeid), parent, &request.text()?)
            }
        };
        Ok(Reply::of(self.entry(Some(found?))))
    }

    pub(super) fn create(&self, request: &mut Request<'_>) -> Result<Reply> {
        request.require_room(size_of::<EntryOut>() + size_of::<OpenOut>())?;
        self.require_spare_nodes(1)?;
        let CreateIn { mode, umask, .. } = request.take()?;
        let (parent, caller) = (request.node(), request.caller());
        let file = new_file(FileKind::File, mode, umask);
        let found = if request.header.opcode == op::CREATE {
            self.overlay.create(parent, &request.text()?, &file, &caller)?
        } else {
            let mut found = self.overlay.create_unnamed(parent, &file, &caller)?;
            // The guest takes one link away, as from a file that was created and then unlinked.
            found.metadata.nlink = 1;
            found
        };
        Ok(Reply::Bytes([self.entry(Some(found)).as_slice(), self.opened().as_slice()].concat()))
    }

    pub(super) fn list(&self, request: &mut Request<'_>) -> Result<Reply> {
        let ReadIn { offset, size, .. } = request.take()?;
        request.require_room(size as usize)?;
        let (mut listing, mut over_limit) = (Vec::new(), Vec::new());
        let listed = self.overlay.read_dir(request.node(), offset, |entry| {
            let length = size_of::<EntryOut>() + size_of::<Dirent>() + entry.name.len();
            let end = listing.len() + length.next_multiple_of(8);
            if end > size as usize {
                return false;
            }
            let mut found = entry.found;
            over_limit.extend(found.take_if(|_| self.require_spare_nodes(0).is_err()));
            let dirent = Dirent {
                ino: entry.ino,
                off: entry.position,
                namelen: entry.name.len() as u32,
                type_: entry.kind.mode_bits() >> 12,
            };
            listing.extend(self.entry(found).as_slice());
            listing.extend(dirent.as_slice());
            listing.extend(entry.name.as_bytes());
            listing.resize(end, 0);
            true
        });
        over_limit.iter().for_each(|found| self.overlay.forget(found.id, 1));
        // What was added holds references, so it must arrive. The next request meets the error.
        if listing.is_empty() {
            listed?;
        }
        Ok(Reply::Bytes(listing))
    }

    fn require_spare_nodes(&self, count: u64) -> Result<()> {
        let limit = self.options.max_nodes;
        if self.overlay.nodes_held() + count <= limit {
            return Ok(());
        }
        let cause = format!(
            "the guest holds {limit} files, which is the limit; raise --max-nodes, or write 2 to \
             the guest's /proc/sys/vm/drop_caches"
        );
        Err(Error::because(Errno::NFILE, cause))
    }

    /// Node 0 says that a name is missing, in a way that the guest may cache. In a listing it says
    /// nothing.
    fn entry(&self, found: Option<Found>) -> EntryOut {
        let attr_ttl = found.map_or(Duration::ZERO, |found| self.attr_ttl(&found.metadata));
        EntryOut {
            nodeid: found.map_or(0, |found| found.id.0),
            generation: found.map_or(0, |found| found.generation.into()),
            entry_valid: self.ttl.as_secs(),
            entry_valid_nsec: self.ttl.subsec_nanos(),
            attr_valid: attr_ttl.as_secs(),
            attr_valid_nsec: attr_ttl.subsec_nanos(),
            attr: found.map(|found| attr(&found.metadata)).unwrap_or_default(),
        }
    }

    /// Nothing can tell the guest that a direct write has cleared setuid or setgid. So it may not
    /// cache them where others than the owner can write, and could then run their own code.
    pub(super) fn attr_ttl(&self, file: &Metadata) -> Duration {
        let at_risk = file.permissions & 0o6000 != 0 && file.permissions & 0o022 != 0;
        if at_risk && file.kind == FileKind::File { Duration::ZERO } else { self.ttl }
    }
}

pub(super) fn attr(metadata: &Metadata) -> Attr {
    Attr {
        ino: metadata.ino,
        size: metadata.size,
        blocks: metadata.blocks,
        atime: metadata.atime.seconds as u64,
        mtime: metadata.mtime.seconds as u64,
        ctime: metadata.ctime.seconds as u64,
        atimensec: metadata.atime.nanoseconds,
        mtimensec: metadata.mtime.nanoseconds,
        ctimensec: metadata.ctime.nanoseconds,
        mode: metadata.kind.mode_bits() | metadata.permissions,
        nlink: metadata.nlink,
        uid: metadata.uid,
        gid: metadata.gid,
        rdev: metadata.rdev.packed(),
        blksize: metadata.block_size,
        flags: 0,
    }
}
