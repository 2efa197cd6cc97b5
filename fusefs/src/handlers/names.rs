//! The requests that hand out nodes and take them back.

use std::ffi::OsStr;

use plyfs_overlay::{Device, Error, FileKind, Found, NewFile, NodeId, Result};
use rustix::io::Errno;

use super::{Client, Handlers};
use crate::protocol::{Entry, Kind, Listed, Payload, Reply, Request};

impl Handlers {
    pub(super) fn lookup(&self, parent: NodeId, name: &OsStr) -> Result<Reply> {
        match self.overlay.lookup(parent, name)? {
            Some(found) => {
                self.require_spare_nodes(0).inspect_err(|_| self.overlay.forget(found.id, 1))?;
                Ok(Reply::Entry(self.hand_over(found)))
            }
            None if self.portable().is_some() => Err(Errno::NOENT.into()),
            None => Ok(Reply::Absent(self.ttl_of(parent))),
        }
    }

    pub(super) fn forget(&self, nodes: &[(NodeId, u64)]) -> Reply {
        // The portable mode holds the references, and lets go of them by itself.
        if self.portable().is_none() {
            nodes.iter().for_each(|&(id, count)| self.overlay.forget(id, count));
        }
        Reply::Done
    }

    pub(super) fn mknod(
        &self,
        request: &Request,
        name: &OsStr,
        mode: u32,
        umask: u32,
        rdev: Device,
    ) -> Result<Reply> {
        let kind = FileKind::from_mode(mode).filter(|&kind| kind != FileKind::Symlink);
        let mut file = new_file(kind.ok_or(Errno::INVAL)?, mode, umask);
        file.rdev = rdev;
        self.make_to_open(request, name, &file).map(Reply::Entry)
    }

    pub(super) fn mkdir(
        &self,
        request: &Request,
        name: &OsStr,
        mode: u32,
        umask: u32,
    ) -> Result<Reply> {
        self.make(request, name, &new_file(FileKind::Directory, mode, umask)).map(Reply::Entry)
    }

    pub(super) fn symlink(&self, request: &Request, name: &OsStr, target: &OsStr) -> Result<Reply> {
        let mut file = NewFile::new(FileKind::Symlink, 0o777);
        file.target = target;
        self.make(request, name, &file).map(Reply::Entry)
    }

    /// A guest that opens no files is declined, and sends `MKNOD`, which no `RELEASE` follows.
    pub(super) fn create(
        &self,
        request: &Request,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: u32,
    ) -> Result<Reply> {
        let file = new_file(FileKind::File, mode, umask);
        match self.client {
            Client::Linux(_) => {
                let entry = self.make_to_open(request, name, &file)?;
                Ok(Reply::Created(entry, self.flags_for_creator(request.thread, flags)))
            }
            _ if self.client.declines(Kind::Open) => Err(Errno::NOSYS.into()),
            _ => self.created(self.make(request, name, &file)?),
        }
    }

    pub(super) fn tmpfile(&self, request: &Request, mode: u32, umask: u32) -> Result<Reply> {
        if self.portable().is_some() {
            return Err(Errno::NOSYS.into());
        }
        let file = new_file(FileKind::File, mode, umask);
        let mut entry =
            self.add(|| self.overlay.create_unnamed(request.node, &file, &request.caller))?;
        // The kernel takes one link away, as from a file that was created and then unlinked.
        entry.metadata.nlink = 1;
        self.created(entry)
    }

    /// The engine's positions need no handle, so they hold from one open to the next.
    pub(super) fn list(
        &self,
        dir: NodeId,
        position: u64,
        payload: &mut dyn Payload,
    ) -> Result<Reply> {
        let mut is_empty = true;
        let listed = self.overlay.read_dir(dir, position, |entry| {
            let found = entry.found.filter(|_| self.require_spare_nodes(0).is_ok());
            let node =
                found.map(|found| self.entry(found.id, found.generation.into(), found.metadata));
            let mut unused = entry.found;
            match payload.list(entry, node) {
                Listed::NoRoom => return false,
                Listed::Name => {}
                Listed::NameAndNode => unused = None,
                Listed::NameAndForget => self.overlay.reserve(NodeId(entry.ino)),
            }
            unused.inspect(|found| self.overlay.forget(found.id, 1));
            is_empty = false;
            true
        });
        // What was added holds references, so it must arrive. The next request meets the error.
        if is_empty {
            listed?;
        }
        Ok(Reply::Listed { is_at_end: is_empty })
    }

    fn make(&self, request: &Request, name: &OsStr, file: &NewFile<'_>) -> Result<Entry> {
        self.add(|| self.overlay.create(request.node, name, file, &request.caller))
    }

    fn make_to_open(&self, request: &Request, name: &OsStr, file: &NewFile<'_>) -> Result<Entry> {
        match self.make(request, name, file) {
            // A live lower has just got the name. This makes the kernel look it up and open it.
            Err(error) if error.is(Errno::EXIST) && self.has_live_lowers => {
                Err(Errno::STALE.into())
            }
            made => made,
        }
    }

    /// Changes nothing unless the client can be given the node.
    pub(super) fn add(&self, change: impl FnOnce() -> Result<Found>) -> Result<Entry> {
        self.require_spare_nodes(1)?;
        Ok(self.hand_over(change()?))
    }

    fn created(&self, entry: Entry) -> Result<Reply> {
        self.open_flags(Kind::Create, entry.id).map(|flags| Reply::Created(entry, flags))
    }

    fn hand_over(&self, found: Found) -> Entry {
        self.client.kernel_cache().inspect(|cache| cache.settle(found.id));
        let adopted = self.portable().map(|portable| portable.adopt(found.id));
        self.entry(found.id, adopted.unwrap_or(found.generation.into()), found.metadata)
    }

    fn require_spare_nodes(&self, count: u64) -> Result<()> {
        match self.client {
            Client::Guest { max_nodes, .. } if self.overlay.nodes_held() + count > max_nodes => {
                let cause = format!(
                    "the guest holds {max_nodes} files, which is the limit; raise --max-nodes, or \
                     write 2 to the guest's /proc/sys/vm/drop_caches"
                );
                Err(Error::because(Errno::NFILE, cause))
            }
            _ => Ok(()),
        }
    }
}

fn new_file(kind: FileKind, mode: u32, umask: u32) -> NewFile<'static> {
    let mut file = NewFile::new(kind, mode & 0o7777);
    file.umask = umask;
    file
}
