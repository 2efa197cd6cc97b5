//! Listing a directory for a program that looks its files up one by one, as `git status` does.
//!
//! One `READDIRPLUS` fills a directory, but only the kernel can send it. So a thread lists the
//! directory through the program's own view. The program waits meanwhile, or it would outrun that.
//! It must not wait in its `LOOKUP`, which holds a name that the listing needs. That answer's
//! attributes expire at once instead, and the `GETATTR` that follows is held.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};
use plyfs_overlay::{FileKind, NodeId, Overlay};
use rustix::fs::{Mode, OFlags, RawDir, ResolveFlags, open, openat2};

use crate::protocol::{Entry, Request};
use crate::sys;

/// After so many lookups of files without a read, a program is taken to be scanning.
const SCAN: usize = 32;
/// For fewer, lookups cost less than a listing.
const FEWEST_ENTRIES: usize = 4;
/// This bounds what is listed in vain.
const ENTRIES_PER_LOOKUP: usize = 64;
const MOST_THREADS_KNOWN: usize = 256;
/// The longest that a program waits for a listing, which a change may hold up.
const PATIENCE: Duration = Duration::from_millis(20);

pub(crate) struct Lister {
    overlay: Arc<Overlay>,
    /// Where the callers see the mount.
    mountpoint: PathBuf,
    /// The files that were looked up since the last read.
    unread: AtomicUsize,
    /// How many of those make a scan. It doubles while listings fail, as they do after a `chroot`.
    scan: AtomicUsize,
    state: Mutex<State>,
    queued: Condvar,
    listed: Condvar,
}

#[derive(Default)]
struct State {
    /// By thread: the file whose attributes it will ask for, and its directory.
    expected: HashMap<u32, (NodeId, NodeId)>,
    /// Each with its path, and a thread that sees it there.
    queue: VecDeque<(NodeId, PathBuf, u32)>,
    /// Those in the queue, and those that are being listed.
    pending: Vec<NodeId>,
    is_stopped: bool,
}

impl Lister {
    pub(crate) fn new(overlay: Arc<Overlay>, mountpoint: PathBuf) -> Arc<Self> {
        let (unread, state, queued, listed) = Default::default();
        Arc::new(Self { overlay, mountpoint, unread, scan: SCAN.into(), state, queued, listed })
    }

    pub(crate) fn note_read(&self) {
        self.unread.store(0, Relaxed);
    }

    /// Comes before `found` is sent as the answer to a `LOOKUP`.
    pub(crate) fn note_lookup(&self, request: &Request, found: &mut Entry) {
        if found.metadata.kind == FileKind::Directory
            || self.unread.fetch_add(1, Relaxed) < self.scan.load(Relaxed)
        {
            return;
        }
        let pays = |(held, more)| more >= FEWEST_ENTRIES && more <= held * ENTRIES_PER_LOOKUP;
        // Whoever lists the directory will meet an error.
        if self.overlay.held_and_unlisted(request.node).is_ok_and(|counts| counts.is_some_and(pays))
        {
            let mut state = self.state.lock();
            if state.expected.len() >= MOST_THREADS_KNOWN {
                state.expected.clear();
            }
            state.expected.insert(request.thread, (found.id, request.node));
            found.attr_ttl = Duration::ZERO;
        }
    }

    /// If this `GETATTR` is to wait for a listing, starts that and returns the directory.
    pub(crate) fn start_for(&self, request: &Request) -> Option<NodeId> {
        let mut state = self.state.lock();
        let (_, dir) = state.expected.remove(&request.thread).filter(|it| it.0 == request.node)?;
        if !state.pending.contains(&dir) {
            let path = self.mountpoint.join(self.overlay.path_of(dir).ok()?);
            state.queue.push_back((dir, path, request.thread));
            state.pending.push(dir);
            self.queued.notify_one();
        }
        Some(dir)
    }

    pub(crate) fn wait_for(&self, dir: NodeId) {
        let is_pending = |state: &mut State| state.pending.contains(&dir);
        self.listed.wait_while_for(&mut self.state.lock(), is_pending, PATIENCE);
        if let Ok(None) = self.overlay.held_and_unlisted(dir) {
            self.scan.store(SCAN, Relaxed);
        } else {
            self.scan.store(self.scan.load(Relaxed).saturating_mul(2), Relaxed);
            self.unread.store(0, Relaxed);
        }
    }

    /// A thread that lists. It uses none of the process's descriptors, and so logs nothing.
    pub(crate) fn run(&self) {
        // It cannot be killed while it waits for an answer, and would keep the connection open.
        let is_apart = sys::leave_descriptors().is_ok();
        let mut buffer = Vec::new();
        let mut state = self.state.lock();
        while !state.is_stopped {
            let Some((dir, path, thread)) = state.queue.pop_front() else {
                self.queued.wait(&mut state);
                continue;
            };
            buffer.resize(128 << 10, MaybeUninit::uninit());
            // The program then looks each name up itself, and meets any error that matters.
            drop(MutexGuard::unlocked(&mut state, || {
                is_apart.then(|| list(thread, path, &mut buffer))
            }));
            state.pending.retain(|other| *other != dir);
            self.listed.notify_all();
        }
    }

    pub(crate) fn stop(&self) {
        self.state.lock().is_stopped = true;
        self.queued.notify_all();
    }
}

fn list(thread: u32, path: PathBuf, buffer: &mut [MaybeUninit<u8>]) -> io::Result<()> {
    let root = open(format!("/proc/{thread}/root"), OFlags::PATH, Mode::empty())?;
    let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    let dir = openat2(root, path, OFlags::DIRECTORY, Mode::empty(), inside)?;
    let mut entries = RawDir::new(&dir, buffer);
    while entries.next().transpose()?.is_some() {}
    Ok(())
}
