//! The one handler of each FUSE request, whichever transport it came by.
//!
//! A client gets every node that is counted as its own, and a panic fails its request alone. What
//! differs between clients is decided by [`Client`], never by a transport.

mod attributes;
mod cache;
mod data;
mod failures;
mod names;
mod seek;
mod uncached;

use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use plyfs_overlay::{Config, Error, Overlay, RenameMode, Result, catch_panic, work_for};
use rustix::io::Errno;

use crate::portable::Portable;
use crate::protocol::{Bytes, Kind, Operation, Payload, Reply, Request, Requests};
use attributes::CapabilityRemoval;
#[cfg(feature = "mount")]
pub(crate) use cache::POSIX_ACL;
pub use cache::{Cache, KernelCache};
use failures::Failures;
use uncached::{Creator, UncachedWrites};

/// Whom the handlers serve.
pub enum Client {
    /// This machine's Linux. It checks permissions, caches everything, and hears what goes stale.
    Linux(Arc<dyn KernelCache>),
    /// One that checks no permissions and forgets no node: macOS, or Linux standing in for it.
    Portable(Arc<dyn KernelCache>, Box<Portable>),
    /// The Linux of a virtual machine. It hears nothing but replies, and is not trusted.
    Guest { cache: Cache, max_nodes: u64 },
}

pub struct Handlers {
    overlay: Arc<Overlay>,
    client: Client,
    /// How long the client may keep a name or attributes.
    ttl: Duration,
    acls: bool,
    writeback: bool,
    has_live_lowers: bool,
    requests: Requests,
    failures: Failures,
    capability_removal: CapabilityRemoval,
    creator: Creator,
    uncached_writes: UncachedWrites,
}

impl Handlers {
    pub fn new(overlay: Arc<Overlay>, config: &Config, client: Client) -> Self {
        Self {
            overlay,
            ttl: client.ttl(config.cache_timeout),
            acls: !config.no_acl && !config.no_xattrs,
            writeback: config.writeback && !matches!(client, Client::Guest { .. }),
            has_live_lowers: config.live_lowers && matches!(client, Client::Linux(_)),
            client,
            requests: Requests::default(),
            failures: Failures::default(),
            capability_removal: CapabilityRemoval::default(),
            creator: Creator::default(),
            uncached_writes: UncachedWrites::default(),
        }
    }

    pub fn requests(&self) -> Requests {
        self.requests.clone()
    }

    /// Runs all of a transport's `work` on one request: it is counted, has a span in the log, and
    /// ends in an errno if it fails or panics.
    pub fn serve<T>(
        &self,
        request: &Request,
        work: impl FnOnce() -> Result<T>,
    ) -> std::result::Result<T, i32> {
        let &Request { kind, id, caller, thread, node } = request;
        let (uid, gid, node) = (caller.uid, caller.gid, node.0);
        let _span =
            tracing::debug_span!("request", kind = %kind.name(), id, uid, gid, thread, node)
                .entered();
        self.requests.count(kind);
        work_for(caller.pid);
        catch_panic(work).map_err(|error| {
            self.log_failure(kind, &error);
            error.errno()
        })
    }

    pub fn log_failure(&self, kind: Kind, error: &Error) {
        self.failures.log(kind, error);
    }

    /// Answers a request, within [`serve`](Self::serve).
    pub fn handle(
        &self,
        request: &Request,
        mut operation: Operation,
        payload: &mut dyn Payload,
    ) -> Result<Reply> {
        tracing::debug!("asked: {operation:?}");
        // Reads and writes look at their file itself, and nobody waits for a `FORGET`.
        if !matches!(request.kind, Kind::Read | Kind::Write | Kind::Forget) {
            self.overlay.catch_up()?;
        }
        let admit = |portable| Portable::admit(portable, request, &mut operation);
        let _pins = self.portable().map(admit).transpose()?;
        let reply = self.dispatch(request, operation, payload)?;
        tracing::debug!("answered: {reply:?}");
        Ok(reply)
    }

    fn dispatch(
        &self,
        request: &Request,
        operation: Operation,
        payload: &mut dyn Payload,
    ) -> Result<Reply> {
        use Operation::*;
        let (overlay, node, done) = (&self.overlay, request.node, |()| Reply::Done);
        match operation {
            // A client that unmounts or reboots does not say what it held.
            Init | Destroy => {
                overlay.forget_all();
                Ok(Reply::Done)
            }
            Lookup(name) => self.lookup(node, &name),
            Forget(nodes) => Ok(self.forget(&nodes)),
            Mknod { name, mode, umask, rdev } => self.mknod(request, &name, mode, umask, rdev),
            Mkdir { name, mode, umask } => self.mkdir(request, &name, mode, umask),
            Symlink { name, target } => self.symlink(request, &name, &target),
            Link { file, name } => self.add(|| overlay.link(file, node, &name)).map(Reply::Entry),
            Create { name, mode, umask, flags } => self.create(request, &name, mode, umask, flags),
            TmpFile { mode, umask } => self.tmpfile(request, mode, umask),
            Unlink(name) => overlay.unlink(node, &name).map(done),
            Rmdir(name) => overlay.remove_dir(node, &name).map(done),
            Rename { name, to, new_name, flags } => {
                let modes = [RenameMode::Replace, RenameMode::NoReplace, RenameMode::Exchange];
                let mode = *modes.get(flags as usize).ok_or(Errno::INVAL)?;
                overlay.rename((node, &name), (to, &new_name), mode).map(done)
            }
            ReadDir { position } | ReadDirPlus { position } => self.list(node, position, payload),
            ReadLink => Ok(Reply::Bytes(Bytes(overlay.read_link(node)?.into_vec()))),

            GetAttr => Ok(self.attributes(node, overlay.metadata(node)?)),
            SetAttr { change, has_ctime: true, .. } if self.is_idle_writeback(node, &change)? => {
                Ok(self.attributes(node, overlay.metadata(node)?))
            }
            SetAttr { change, .. } => self.set_attributes(request, change),
            Access { mask } => self.access(node, mask).map(done),
            GetXattr { name, room } => self.get_xattr(node, &name, room),
            ListXattr { room } => self.list_xattrs(request, room),
            SetXattr { name, value, flags } => {
                self.set_xattr(request, &name, &value.0, flags).map(done)
            }
            RemoveXattr(name) => self.remove_xattr(request, &name).map(done),
            StatFs => overlay.space().map(Reply::Space),

            Open { .. } | OpenDir { .. } => self.open(request),
            Release => Ok(self.release(node)),
            Read { offset, size, flags } => self.read(node, offset, size, flags, payload),
            Write(write) => self.write(request, &write, payload),
            CopyFileRange { offset, to, length } => self.copy_range((node, offset), to, length),
            Fallocate { offset, length, mode } => {
                overlay.allocate(node, offset, length, mode).map(done)
            }
            Lseek { offset, whence } => self.seek(node, offset, whence).map(Reply::Offset),
            // NFS sends one for each close after a write, which nothing tells from an `fsync`.
            Fsync { .. } if self.portable().is_some() => overlay.write_out(node).map(done),
            Fsync { data_only } | FsyncDir { data_only } => overlay.sync(node, data_only).map(done),
            SyncFs => overlay.sync_all().map(done),

            Ioctl => Err(Errno::NOTTY.into()),
            // The client does without these from now on. `STATX` only adds the birth time, which a
            // listing cannot cache: every `ls -l` would ask.
            Flush | Statx | Other => Err(Errno::NOSYS.into()),
        }
    }

    fn portable(&self) -> Option<&Portable> {
        match &self.client {
            Client::Portable(_, portable) => Some(portable),
            _ => None,
        }
    }
}
