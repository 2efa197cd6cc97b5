//! Putting a file's data into the kernel's cache before a program asks for it.
//!
//! The kernel overwrites whatever it has cached, even a page that a program has just changed. So
//! only a file is pushed of which it has no data, and a push ends before any answer that could give
//! it some, or let a program write. A `READ` cannot wait for that, since it holds the pages that the
//! push waits for. The memory that is being pushed is revoked instead: the kernel reaches for each
//! page of it only once it has locked the page to overwrite.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use fuser::{INodeNo, Notifier};
use parking_lot::{Condvar, Mutex};
use plyfs_overlay::{NodeId, Overlay, Result};

use crate::sys::Revocable;

const LARGEST_FILE: usize = 1 << 20;

pub(crate) struct Pusher {
    /// Set once mounted, unless nothing may be pushed.
    notifier: OnceLock<Notifier>,
    buffer: Revocable,
    /// The file that is being pushed, or 0.
    current: AtomicU64,
    phase: Mutex<Phase>,
    ended: Condvar,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Reading,
    Cancelled,
    Storing,
    Revoked,
}

impl Pusher {
    pub(crate) fn new() -> io::Result<Self> {
        let (notifier, current, ended) = Default::default();
        let (buffer, phase) = (Revocable::new(LARGEST_FILE)?, Phase::Reading.into());
        Ok(Self { notifier, buffer, current, phase, ended })
    }

    pub(crate) fn connect(&self, notifier: Notifier) {
        self.notifier.get_or_init(|| notifier);
    }

    /// One thread at a time may push.
    pub(super) fn push(&self, overlay: &Overlay, id: NodeId) -> Result<()> {
        let Some(notifier) = self.notifier.get() else { return Ok(()) };
        self.current.store(id.0, SeqCst);
        let store = |length| {
            let mut phase = self.phase.lock();
            if *phase == Phase::Reading {
                *phase = Phase::Storing;
                drop(phase);
                if let Err(error) = self.buffer.store(notifier, INodeNo(id.0), length) {
                    tracing::debug!("node {} was not pushed whole: {error}", id.0);
                }
            }
        };
        let fill = |file: std::os::fd::BorrowedFd<'_>, at, part| self.buffer.fill(file, at, part);
        let pushed =
            plyfs_overlay::catch_panic(|| overlay.read_unread(id, LARGEST_FILE, fill, store));
        let mut phase = self.phase.lock();
        self.current.store(0, SeqCst);
        self.ended.notify_all();
        if std::mem::replace(&mut *phase, Phase::Reading) == Phase::Revoked {
            self.buffer.restore()?;
        }
        pushed
    }

    /// After this, a push of `id` changes no page that it has not locked already.
    pub(crate) fn interrupt(&self, id: NodeId) -> io::Result<()> {
        let is_current = || id.0 != 0 && self.current.load(SeqCst) == id.0;
        let Some(mut phase) = is_current().then(|| self.phase.lock()).filter(|_| is_current())
        else {
            return Ok(());
        };
        *phase = match *phase {
            Phase::Reading => Phase::Cancelled,
            Phase::Storing => self.buffer.revoke().map(|()| Phase::Revoked)?,
            ended => ended,
        };
        Ok(())
    }

    /// For whoever is about to make `id` shorter, which a push would undo. No page may be locked.
    pub(crate) fn wait_for(&self, id: NodeId) {
        let mut phase = self.phase.lock();
        while self.current.load(SeqCst) == id.0 {
            match *phase {
                Phase::Reading | Phase::Cancelled => return *phase = Phase::Cancelled,
                Phase::Storing | Phase::Revoked => self.ended.wait(&mut phase),
            }
        }
    }
}
