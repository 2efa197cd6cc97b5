//! The way of a request from fuser to the handlers: whether it waits in a backlog, and who replies.

use std::sync::Arc;

use fuser::INodeNo;
use plyfs_overlay::{Caller, Config, NodeId, Overlay, PORTABLE};

use super::backlog::{Backlog, is_draining};
use super::checks_permissions;
use super::invalidation::Invalidations;
use super::read::LARGE_READ;
use super::reply::Answer;
use crate::handlers::{Client, Handlers};
use crate::nfs::Nfs;
use crate::portable::{Platform, Portable};
use crate::protocol::{Kind, Operation, Payload, Request, Write};
use crate::sys;
use crate::workers::{WORKERS, Workers};

/// Each backlog takes a worker too, and the rest are for reads.
const MOST_CHANGES: usize = WORKERS - 4;

pub(super) struct Adapter {
    overlay: Arc<Overlay>,
    pub(super) handlers: Handlers,
    pub(super) checks_permissions: bool,
    nfs: Option<Nfs>,
    workers: Option<Arc<Workers>>,
    /// The pages that a seek waits for come as requests, for which a worker must be left.
    seeks: Backlog,
    /// Changes that wait for a job, or for one long copy-up, must leave workers for the reads.
    changes: Backlog,
    /// Requests that wait for a listing, which needs a worker too.
    scans: Backlog,
    /// Each change that has a worker to itself holds a clone.
    changing: Arc<()>,
}

impl Adapter {
    pub(super) fn new(
        overlay: Arc<Overlay>,
        config: &Config,
        workers: Option<Arc<Workers>>,
        invalidations: Arc<Invalidations>,
    ) -> Self {
        let checks_permissions = checks_permissions(config);
        let client = if PORTABLE {
            let (ttl, open_flags) = (sys::PORTABLE_TTL, sys::OPENED.bits());
            let platform = Platform { ttl, open_flags, checks_permissions };
            Client::Portable(invalidations, Portable::new(overlay.clone(), platform).into())
        } else {
            Client::Linux(invalidations)
        };
        let handlers = Handlers::new(overlay.clone(), config, client);
        let (seeks, changes, scans, changing) = Default::default();
        let nfs = sys::IS_NFS.then(Nfs::default);
        Self {
            overlay,
            handlers,
            checks_permissions,
            nfs,
            workers,
            seeks,
            changes,
            scans,
            changing,
        }
    }

    pub(super) fn serve(
        &self,
        sent: &fuser::Request,
        ino: INodeNo,
        operation: Operation,
        reply: impl Answer,
    ) {
        self.serve_with(sent, ino, operation, &[], reply);
    }

    /// The same, with the `data` of a `WRITE`.
    pub(super) fn serve_with(
        &self,
        sent: &fuser::Request,
        ino: INodeNo,
        operation: Operation,
        data: &[u8],
        reply: impl Answer,
    ) {
        let (kind, node, thread) = (operation.kind(), NodeId(ino.0), sent.pid());
        let mut caller =
            Caller::new(sent.uid().unwrap_or(u32::MAX), sent.gid().unwrap_or(u32::MAX));
        caller.pid = Some(thread).filter(|&thread| thread != 0);
        let request = Request { kind, id: sent.request_id().0, caller, thread, node };
        let share = kind.is_change().then(|| self.changing.clone());
        let must_wait =
            |share| Arc::strong_count(share) > MOST_CHANGES || self.overlay.holds_changes();
        if let Some(wait) =
            self.workers.as_ref().and_then(|workers| workers.listing_before(&request))
        {
            let answer = move |adapter: &Self| {
                wait();
                adapter.answer(&request, operation, &[], reply);
            };
            return self.scans.add(self, Box::new(answer));
        }
        let backlog = match operation {
            Operation::Lseek { offset, whence }
                if self.handlers.may_meet_hole(node, offset, whence) =>
            {
                &self.seeks
            }
            // It may wait for pages too, which would be behind it among the changes.
            Operation::Write(Write { is_uncached: true, .. })
                if share.as_ref().is_some_and(must_wait) =>
            {
                &self.seeks
            }
            _ if share.as_ref().is_some_and(must_wait) => &self.changes,
            _ => return self.answer(&request, operation, data, reply),
        };
        drop(share);
        let data = data.to_owned();
        backlog
            .add(self, Box::new(move |adapter| adapter.answer(&request, operation, &data, reply)));
    }

    fn answer(
        &self,
        request: &Request,
        operation: Operation,
        mut data: &[u8],
        mut reply: impl Answer,
    ) {
        // The thread whose core the reply should find.
        let waiter = match operation {
            // Read-ahead is faster beside its caller than in turns with it.
            Operation::Read { size: LARGE_READ.., .. } => 0,
            _ => request.thread,
        };
        let (handlers, kind, written) = (&self.handlers, request.kind, data);
        let workers = self.workers.as_ref().filter(|_| !is_draining());
        workers.inspect(|workers| workers.begin(kind));
        let payload: &mut dyn Payload = if kind == Kind::Write { &mut data } else { &mut reply };
        let is_first_read = matches!(operation, Operation::Read { offset: 0, .. });
        let outcome = handlers.serve(request, || {
            let mut outcome = match &self.nfs {
                Some(nfs) => nfs.handle(handlers, request, operation, written, payload),
                None => handlers.handle(request, operation, payload),
            };
            if let Some(workers) = &self.workers {
                workers.before_reply(request, is_first_read, outcome.as_mut().ok())?;
            }
            outcome
        });
        let send = move || reply.send(outcome.map_err(sys::errno));
        match workers {
            Some(workers) => workers.end(kind, waiter, send),
            None => send(),
        }
    }

    /// Runs `work`, for which no one caller waits, as the workers would a request of this `kind`.
    pub(super) fn run_as(&self, kind: Kind, work: impl FnOnce()) {
        self.workers.iter().for_each(|workers| workers.begin(kind));
        work();
        self.workers.iter().for_each(|workers| workers.end(kind, 0, || {}));
    }
}
