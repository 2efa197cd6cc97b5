//! Fetching, between two commands, the attributes that the first has made the kernel drop.
//!
//! A read, a listing or a change makes the next `stat` of that file ask the server. Only the kernel
//! can send that request, so a thread makes the `stat` through the mount.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use plyfs_overlay::{NodeId, Overlay};
use rustix::fs::{Mode, OFlags, ResolveFlags, fstat, open, openat2};

use crate::protocol::{Kind, Request};
use crate::sys;

/// They take about a second.
const MOST_FILES: usize = 50_000;
/// How many are fetched between two looks at whether the machine is busy.
const BATCH: usize = 64;
/// The command that has just ended keeps it busy for a moment.
const PAUSE: Duration = Duration::from_millis(2);
const MOST_PAUSES: usize = 50;

pub(crate) struct Restat {
    overlay: Arc<Overlay>,
    /// The mount's root. Nothing is noted without it.
    root: OnceLock<OwnedFd>,
    dropped: Mutex<Vec<NodeId>>,
}

impl Restat {
    pub(crate) fn new(overlay: Arc<Overlay>) -> Arc<Self> {
        Arc::new(Self { overlay, root: OnceLock::new(), dropped: Mutex::default() })
    }

    pub(crate) fn connect(self: &Arc<Self>, root: OwnedFd) -> Arc<Self> {
        self.root.get_or_init(|| root);
        self.clone()
    }

    pub(crate) fn note(&self, request: &Request) {
        let kind = request.kind;
        let drops = matches!(kind, Kind::Read | Kind::ReadDirPlus)
            || kind.is_change() && kind != Kind::SetAttr;
        if drops && self.root.get().is_some() {
            let mut dropped = self.dropped.lock();
            if dropped.len() < MOST_FILES && dropped.last() != Some(&request.node) {
                dropped.push(request.node);
            }
        }
    }

    /// Starts on what has been noted. Whoever uses a file that this misses fetches it then.
    pub(crate) fn start(self: &Arc<Self>) {
        let (this, nodes) = (self.clone(), std::mem::take(&mut *self.dropped.lock()));
        if !nodes.is_empty() {
            drop(thread::Builder::new().name("restat".into()).spawn(move || this.run(&nodes)));
        }
    }

    fn run(self: Arc<Self>, nodes: &[NodeId]) -> io::Result<()> {
        let number = self.root.get().ok_or(io::ErrorKind::NotConnected)?.as_raw_fd();
        let paths: Vec<_> = nodes.iter().filter_map(|&id| self.overlay.path_of(id).ok()).collect();
        drop(self);
        // Like a lister, it would keep the connection of a killed server open.
        sys::leave_descriptors()?;
        let root = open(format!("/proc/self/fd/{number}"), OFlags::PATH, Mode::empty())?;
        let mut pauses = 0..MOST_PAUSES;
        for batch in paths.chunks(BATCH) {
            while sys::is_machine_busy() {
                let Some(_) = pauses.next() else { return Ok(()) };
                thread::sleep(PAUSE);
            }
            batch.iter().for_each(|path| _ = stat(&root, path));
        }
        Ok(())
    }
}

fn stat(root: &OwnedFd, path: &Path) -> io::Result<()> {
    let (path, flags) = (Path::new("/").join(path), OFlags::PATH | OFlags::NOFOLLOW);
    let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    fstat(openat2(root, path, flags, Mode::empty(), inside)?)?;
    Ok(())
}
