//! Which files a program will read next, if it reads them in the order of their listings.
//!
//! A file that was pushed is read without a request, so only the misses show that the guess still
//! holds. Each one renews a credit, which doubles as long as they come in order.

use std::time::{Duration, Instant};

use plyfs_overlay::{NodeId, Overlay, ReadOrder};

/// The credit, in files, from which on anything is pushed. It takes five misses in a row.
const LEAST_CREDIT: usize = 8;
const MOST_CREDIT: usize = 256;
/// How many names of a listing are looked at in one go.
const BATCH: usize = 16;
const DEEPEST: usize = 32;

#[derive(Default)]
pub(super) struct NextFiles {
    /// What the next miss renews the credit to.
    trust: usize,
    credit: usize,
    /// A walk goes on in the last one first.
    dirs: Vec<Dir>,
    paused_until: Option<Instant>,
}

struct Dir {
    id: NodeId,
    /// From this place in its listing on, files are left to push.
    start: u32,
    /// The next few of them.
    files: Vec<(u32, NodeId)>,
}

impl NextFiles {
    /// Returns whether there may be something to push.
    pub(super) fn note_miss(&mut self, dir: NodeId, at: u32, order: ReadOrder) -> bool {
        if self.paused_until.is_some_and(|until| Instant::now() < until) {
            return false;
        }
        self.trust = match order {
            ReadOrder::First => self.trust,
            ReadOrder::Next => (self.trust * 2).clamp(1, MOST_CREDIT),
            ReadOrder::Skipping => self.trust / 4,
        };
        self.credit = if self.trust < LEAST_CREDIT { 0 } else { self.trust };
        self.enter(dir, at + 1)
    }

    /// The program has got to the place `at` in the listing of `id`. Returns what a miss does.
    pub(super) fn enter(&mut self, id: NodeId, at: u32) -> bool {
        // It will have asked for that file before a push could arrive.
        let start = at + 1;
        if self.credit == 0 {
            self.dirs.clear();
            return false;
        }
        match self.dirs.iter().rposition(|dir| dir.id == id) {
            Some(depth) => {
                self.dirs.truncate(depth + 1);
                let dir = &mut self.dirs[depth];
                dir.files.retain(|&(at, _)| at >= start);
                dir.start = dir.start.max(start);
            }
            None => {
                self.dirs.drain(..self.dirs.len().saturating_sub(DEEPEST));
                self.dirs.push(Dir { id, start, files: Vec::new() });
            }
        }
        true
    }

    pub(super) fn pause(&mut self, time: Duration) {
        *self = Self { paused_until: Some(Instant::now() + time), ..Self::default() };
    }

    pub(super) fn has_credit(&self) -> bool {
        self.credit > 0
    }

    pub(super) fn is_due(&self) -> bool {
        self.credit > 0 && !self.dirs.is_empty()
    }

    pub(super) fn take(&mut self, overlay: &Overlay) -> Option<NodeId> {
        while let Some(dir) = self.dirs.last_mut().filter(|_| self.credit > 0) {
            if dir.files.is_empty() {
                dir.files = overlay.unread_files(dir.id, dir.start, BATCH).unwrap_or_default();
                dir.start = dir.files.last().map_or(dir.start, |&(at, _)| at + 1);
            }
            // From the far end, or the push and the program would race for each file.
            if let Some((_, file)) = dir.files.pop() {
                self.credit -= 1;
                return Some(file);
            }
            self.dirs.pop();
        }
        None
    }
}
