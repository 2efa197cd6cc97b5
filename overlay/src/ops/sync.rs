//! Getting a file's data to the disk before the name that a rename gives it.
//!
//! A program may have called `syncfs` in between, which FUSE does not pass on. A file that replaces
//! another is written out at once, as ext4 does where it sees the other. One that takes a free name
//! endangers nothing old, and is written out if the program syncs its directory.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use plyfs_layer_index::host::Access;
use plyfs_layer_index::{FileKind, Result};

use crate::inode::Node;
use crate::overlay::Overlay;
use crate::sys;
use crate::upper::Upper;

const MOST_ARRIVALS: usize = 4096;

/// The files that were renamed to a free name. Directories go by their inode numbers, which outlast
/// their nodes.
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
    fn in_directory(&self, dir: u64) -> (u64, Option<Vec<OsString>>) {
        let log = self.0.lock();
        let is_complete = log.dropped <= log.written.get(&dir).copied().unwrap_or(0);
        let names = log.latest.iter().filter(|it| it.dir == dir).map(|it| it.name.clone());
        (log.count, is_complete.then(|| names.collect()))
    }

    fn note_written(&self, dir: u64, count: u64) {
        let mut log = self.0.lock();
        log.latest.retain(|it| it.dir != dir || it.number > count);
        if log.written.len() == MOST_ARRIVALS {
            log.written.clear();
        }
        log.written.insert(dir, count);
    }
}

impl Overlay {
    pub(crate) fn order_data(&self, upper: &Upper, node: &Arc<Node>) -> Result<()> {
        if node.kind != FileKind::File || !upper.is_durable() {
            return Ok(());
        }
        Ok(sys::order_data(&*self.upper_handle(node, Access::Read)?)?)
    }

    /// Before `dir` is synced. Each file stays noted until it is written, for a sync that races this.
    pub(crate) fn order_arrivals(&self, upper: &Upper, dir: &Arc<Node>) -> Result<()> {
        let ino = dir.state().ino;
        let (count, names) = self.arrivals.in_directory(ino);
        let all = || self.reading(dir, |dir| self.names_in_upper(dir));
        for name in names.map_or_else(all, Ok)? {
            match self.child(dir, &name) {
                Ok(Some(node)) if node.has_upper() => self.order_data(upper, &node)?,
                // What the mount refuses to show was not renamed through it.
                Err(error) if !error.is_refusal() => return Err(error),
                _ => {}
            }
        }
        self.arrivals.note_written(ino, count);
        Ok(())
    }
}
