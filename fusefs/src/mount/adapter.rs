//! What every request goes through: counting, pacing, and the shaping of each kind of reply.

use std::borrow::Borrow;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fuser::{
    Errno, FileHandle, FopenFlags, Generation, INodeNo, Notifier, ReplyAttr, ReplyCreate,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyWrite, ReplyXattr,
};
use plyfs_overlay::protocol::{
    FOREVER, Intent, Kind, Privileges, Report, Steward, guarded, work_for,
};
use plyfs_overlay::{
    Caller, Config, DirEntry, Error, FileKind, Found, NodeId, Overlay, PORTABLE, Result,
};

use super::backlog::{Backlog, is_draining};
use super::checks_permissions;
use super::convert::{Sender, attr, blank_attr, node};
use super::invalidation::Invalidations;
use crate::workers::{WORKERS, Workers};
use crate::{Requests, sys};

/// Each backlog takes a worker too, and the rest are for reads.
const MOST_CHANGES: usize = WORKERS - 3;

pub(crate) struct Adapter {
    pub(crate) overlay: Arc<Overlay>,
    requests: Requests,
    workers: Option<Arc<Workers>>,
    /// Only in the portable mode.
    pub(crate) steward: Option<Steward>,
    report: Report,
    /// How long the kernel may keep a name or attributes.
    ttl: Duration,
    pub(crate) enforces_acls: bool,
    pub(crate) writeback: bool,
    pub(crate) privileges: Privileges,
    /// Set once mounted, where the kernel can be made to send its dirty pages.
    pub(crate) notifier: Arc<OnceLock<Notifier>>,
    pub(crate) invalidations: Arc<Invalidations>,
    pub(crate) seeks: Backlog,
    changes: Backlog,
    /// Each change that has a worker to itself holds a clone.
    changing: Arc<()>,
}

impl Adapter {
    pub(crate) fn new(
        overlay: Arc<Overlay>,
        config: &Config,
        requests: Requests,
        workers: Option<Arc<Workers>>,
        invalidations: Arc<Invalidations>,
    ) -> Self {
        let longest = if PORTABLE { sys::PORTABLE_TTL } else { FOREVER };
        Self {
            steward: PORTABLE.then(|| Steward::new(overlay.clone(), checks_permissions(config))),
            overlay,
            requests,
            workers,
            report: Report::default(),
            ttl: config.cache_timeout.unwrap_or(longest).min(longest),
            // Asking for ACLs turns the kernel's permission check on.
            enforces_acls: !config.no_acl && !config.no_xattrs && checks_permissions(config),
            writeback: config.writeback,
            privileges: Privileges::default(),
            notifier: Arc::default(),
            invalidations,
            seeks: Backlog::default(),
            changes: Backlog::default(),
            changing: Arc::default(),
        }
    }

    /// Runs `work` and has `answer` reply. A panic fails this request alone.
    pub(crate) fn serve<T: Send + 'static>(
        &self,
        request: impl Sender,
        kind: Kind,
        work: impl FnOnce(&Overlay) -> Result<T>,
        answer: impl FnOnce(std::result::Result<T, Errno>) + Send + 'static,
    ) {
        self.serve_for(request.caller().pid.unwrap_or(0), kind, work, answer);
    }

    /// The same, with the thread whose core the reply should find, or 0.
    pub(crate) fn serve_for<T: Send + 'static>(
        &self,
        waiter: u32,
        kind: Kind,
        work: impl FnOnce(&Overlay) -> Result<T>,
        answer: impl FnOnce(std::result::Result<T, Errno>) + Send + 'static,
    ) {
        self.requests.count(kind);
        let workers = self.workers.as_ref().filter(|_| !is_draining());
        workers.inspect(|workers| workers.begin(kind));
        work_for(Some(waiter).filter(|&waiter| waiter != 0));
        let outcome = guarded(|| {
            // Reads and writes look at their file itself, and nobody waits for a `FORGET`.
            if !matches!(kind, Kind::Read | Kind::Write | Kind::Forget) {
                self.overlay.catch_up()?;
            }
            work(&self.overlay)
        });
        let outcome = outcome.map_err(|error| self.errno_of(kind, &error));
        match workers {
            Some(workers) => workers.end(kind, waiter, move || answer(outcome)),
            None => answer(outcome),
        }
    }

    /// Has `serve` answer a request that changes something, and lends it the request's `payload`.
    /// Changes that wait for a job, or for one long copy-up, must leave workers for the reads.
    pub(crate) fn change<P: ToOwned<Owned: Send + 'static> + ?Sized>(
        &self,
        request: impl Sender,
        payload: &P,
        serve: impl FnOnce(&Self, Caller, &P) + Send + 'static,
    ) {
        let caller = request.caller();
        let share = self.changing.clone();
        if Arc::strong_count(&share) <= MOST_CHANGES && !self.overlay.holds_changes() {
            return serve(self, caller, payload);
        }
        drop(share);
        let payload = payload.to_owned();
        self.changes.add(self, Box::new(move |adapter| serve(adapter, caller, payload.borrow())));
    }

    /// Runs `work`, for which no one caller waits. If it `is_long`, another worker listens meanwhile.
    pub(crate) fn aside(&self, is_long: bool, work: impl FnOnce()) {
        let kind = if is_long { Kind::SyncFs } else { Kind::Other };
        self.workers.iter().for_each(|workers| workers.begin(kind));
        work();
        self.workers.iter().for_each(|workers| workers.end(kind, 0, || {}));
    }

    /// How long the kernel may keep the attributes of `id`, and the names in it.
    fn ttl_of(&self, id: NodeId) -> Duration {
        self.overlay.cache_limit(id).map_or(self.ttl, |limit| limit.min(self.ttl))
    }

    fn hand_over(&self, found: Found) -> (Found, Generation) {
        self.invalidations.settle(found.id);
        let adopted = self.steward.as_ref().map(|steward| steward.adopt(found.id));
        (found, Generation(adopted.unwrap_or(found.generation.into())))
    }

    pub(crate) fn errno_of(&self, kind: Kind, error: &Error) -> Errno {
        self.report.failed(kind, error);
        Errno::from_i32(error.errno())
    }

    /// The kernel takes `ENOSYS` for success, and never sends this kind of request again.
    pub(crate) fn decline(
        &self,
        request: impl Sender,
        kind: Kind,
        reply: impl FnOnce(Errno) + Send + 'static,
    ) {
        self.serve(request, kind, |_| Ok(()), |_| reply(Errno::ENOSYS));
    }

    pub(crate) fn serve_empty(
        &self,
        request: impl Sender,
        kind: Kind,
        reply: ReplyEmpty,
        work: impl FnOnce(&Overlay) -> Result<()>,
    ) {
        self.serve(request, kind, work, move |outcome| match outcome {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        });
    }

    pub(crate) fn serve_sync(
        &self,
        request: impl Sender,
        kind: Kind,
        ino: INodeNo,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.serve_empty(request, kind, reply, |overlay| {
            let _held = self.admit(request, ino, Intent::Use)?;
            overlay.sync(node(ino), data_only)
        });
    }

    pub(crate) fn serve_entry(
        &self,
        request: impl Sender,
        kind: Kind,
        (parent, reply): (INodeNo, ReplyEntry),
        work: impl FnOnce(&Overlay) -> Result<Option<Found>>,
    ) {
        let work = |overlay: &Overlay| {
            let found = work(overlay)?;
            let ttl = self.ttl_of(found.map_or(node(parent), |found| found.id));
            Ok((found.map(|found| self.hand_over(found)), ttl))
        };
        self.serve(request, kind, work, move |outcome| match outcome {
            Ok((Some((found, generation)), ttl)) => reply.entry_with_ttls(
                &attr_ttl(&found, ttl),
                &ttl,
                &attr(&found.metadata, found.id.0),
                generation,
            ),
            Ok((None, _)) if PORTABLE => reply.error(Errno::ENOENT),
            // Node 0 says that the name is missing in a way that the kernel may cache.
            Ok((None, ttl)) => reply.entry(&ttl, &blank_attr(0, FileKind::File), Generation(0)),
            Err(errno) => reply.error(errno),
        });
    }

    pub(crate) fn serve_create(
        &self,
        request: impl Sender,
        kind: Kind,
        reply: ReplyCreate,
        work: impl FnOnce(&Overlay) -> Result<Found>,
    ) {
        let ttl = self.ttl;
        let work = |overlay: &Overlay| {
            let (found, generation) = self.hand_over(work(overlay)?);
            self.steward.iter().try_for_each(|steward| steward.open(found.id))?;
            Ok((found, generation))
        };
        self.serve(request, kind, work, move |outcome| match outcome {
            Ok((found, generation)) => {
                let (attr, flags) =
                    (attr(&found.metadata, found.id.0), FopenFlags::FOPEN_KEEP_CACHE);
                reply.created_with_ttls(
                    &attr_ttl(&found, ttl),
                    &ttl,
                    &attr,
                    generation,
                    FileHandle(0),
                    flags,
                );
            }
            Err(errno) => reply.error(errno),
        });
    }

    pub(crate) fn serve_attr(
        &self,
        request: impl Sender,
        kind: Kind,
        id: NodeId,
        reply: ReplyAttr,
        work: impl FnOnce(&Overlay) -> Result<plyfs_overlay::Metadata>,
    ) {
        let work = |overlay: &Overlay| {
            let metadata = work(overlay)?;
            self.invalidations.settle(id);
            Ok((metadata, self.ttl_of(id)))
        };
        self.serve(request, kind, work, move |outcome| match outcome {
            Ok((metadata, ttl)) => {
                reply.attr(&ttl, &attr(&metadata, sys::shown_ino(id, &metadata)))
            }
            Err(errno) => reply.error(errno),
        });
    }

    pub(crate) fn serve_written(
        &self,
        request: impl Sender,
        kind: Kind,
        reply: ReplyWrite,
        work: impl FnOnce(&Overlay) -> Result<usize>,
    ) {
        self.serve(request, kind, work, move |outcome| match outcome {
            Ok(count) => reply.written(count as u32),
            Err(errno) => reply.error(errno),
        });
    }

    pub(crate) fn serve_xattr(
        &self,
        request: impl Sender,
        kind: Kind,
        room: u32,
        reply: ReplyXattr,
        work: impl FnOnce(&Overlay) -> Result<Vec<u8>>,
    ) {
        self.serve(request, kind, work, move |outcome| match outcome {
            Ok(value) if room == 0 => reply.size(value.len() as u32),
            Ok(value) if value.len() > room as usize => reply.error(Errno::ERANGE),
            Ok(value) => reply.data(&value),
            Err(errno) => reply.error(errno),
        });
    }

    pub(crate) fn serve_listing(
        &self,
        request: impl Sender,
        dir: NodeId,
        position: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let work = |overlay: &Overlay| {
            let mut added = false;
            let listed = overlay.read_dir(dir, position, |entry| {
                let ttl = self.ttl_of(entry.found.map_or(dir, |found| found.id));
                let fitted = add_entry(overlay, &mut reply, entry, ttl);
                added |= fitted;
                fitted
            });
            // What was added holds references, so it must arrive. The next request meets the error.
            let listed = if added { Ok(()) } else { listed };
            Ok((listed.map_err(|error| self.errno_of(Kind::ReadDirPlus, &error)), reply))
        };
        self.serve(request, Kind::ReadDirPlus, work, move |outcome| match outcome {
            Ok((Ok(()), reply)) => reply.ok(),
            Ok((Err(errno), reply)) => reply.error(errno),
            // After a panic the dropped reply has answered EIO.
            Err(_) => {}
        });
    }
}

/// A lookup's reply has one field for the node id and the inode number. Where they differ, its
/// attributes expire at once, and the `getattr` that follows gives the number.
fn attr_ttl(found: &Found, ttl: Duration) -> Duration {
    if found.id.0 == found.metadata.ino { ttl } else { Duration::ZERO }
}

/// Returns whether the entry fitted.
fn add_entry(
    overlay: &Overlay,
    reply: &mut ReplyDirectoryPlus,
    entry: &DirEntry<'_>,
    ttl: Duration,
) -> bool {
    let cacheable = entry.found.filter(|found| found.id.0 == entry.ino);
    // The kernel lists an entry whose size is impossible, but forgets its node instead of using it.
    // That gives `d_ino` the inode number even where the node id is another.
    let attr = match cacheable {
        Some(found) => attr(&found.metadata, entry.ino),
        None => fuser::FileAttr { size: u64::MAX, ..blank_attr(entry.ino, entry.kind) },
    };
    let generation = Generation(cacheable.map_or(0, |found| found.generation.into()));
    if reply.add(attr.ino, entry.position, entry.name, &ttl, &attr, generation) {
        return false;
    }
    if cacheable.is_none() && entry.name != "." && entry.name != ".." {
        overlay.reserve(NodeId(entry.ino));
        entry.found.inspect(|found| overlay.forget(found.id, 1));
    }
    true
}
