//! The files that were renamed to a free name, and whose data may not be on the disk yet.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::inode::Node;

const MOST_ARRIVALS: usize = 4096;
/// Directories go by their inode numbers, which outlast their nodes.
#[derive(Default)]
pub(crate) struct Arrivals(Mutex<Log>);
#[derive(Default)]
struct Log {
    /// How many there have been, which numbers them from 1.
    count: u64,
    latest: VecDeque<Arrival>,
    /// The number of the last one that had to make room.
    dropped: u64,
    /// The count at which a directory was last written out.
    written: HashMap<u64, u64>,
}

struct Arrival {
    number: u64,
    dir: u64,
    name: OsString,
}

impl Arrivals {
    pub(crate) fn note(&self, dir: &Node, name: &OsStr) {
        let dir = dir.state().ino;
        let log = &mut *self.0.lock();
        if log.latest.len() == MOST_ARRIVALS {
            log.dropped = log.latest.pop_front().map_or(0, |oldest| oldest.number);
        }
        log.count += 1;
        log.latest.push_back(Arrival { number: log.count, dir, name: name.into() });
    }

    /// The count, and the names that have arrived in `dir`, unless some may have been dropped.
    pub(crate) fn in_directory(&self, dir: u64) -> (u64, Option<Vec<OsString>>) {
        let log = self.0.lock();
        let is_complete = log.dropped <= log.written.get(&dir).copied().unwrap_or(0);
        let names = log.latest.iter().filter(|it| it.dir == dir).map(|it| it.name.clone());
        (log.count, is_complete.then(|| names.collect()))
    }

    pub(crate) fn note_written(&self, dir: u64, count: u64) {
        let mut log = self.0.lock();
        log.latest.retain(|it| it.dir != dir || it.number > count);
        if log.written.len() == MOST_ARRIVALS {
            log.written.clear();
        }
        log.written.insert(dir, count);
    }
}
