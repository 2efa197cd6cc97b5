//! Which nodes to hold for a client that never says what it has forgotten, as under NFS.
//!
//! The least used are let go, and only their names are kept. A node's id is its inode number, so
//! a lookup of that name brings it back under the same id. One for which that is not sure stays.

use std::ffi::OsStr;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use plyfs_overlay::{FileKind, NodeId, Overlay, Result, WayBack};
use rustix::io::Errno;

const MOST_NODES: usize = 1 << 13;
/// Of this many files the names are kept for sure, and of twice as many at most.
const MOST_NAMES: usize = 1 << 19;

pub(super) struct Retention {
    overlay: Arc<Overlay>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// Each has one reference in the engine.
    held: HashMap<NodeId, Held>,
    /// Never dropped, since a program may sit in a directory for any time.
    directories: HashMap<NodeId, Name>,
    files: HashMap<NodeId, Name>,
    older_files: HashMap<NodeId, Name>,
    clock: u64,
    /// How many stayed at the last sweep.
    survivors: usize,
}

struct Held {
    /// Opens, and requests under way.
    users: u64,
    used: u64,
    generation: u64,
}

#[derive(Clone)]
struct Name {
    parent: NodeId,
    name: Box<OsStr>,
    generation: u64,
}

/// Keeps a node's id valid.
pub(crate) struct Pin<'a>(&'a Retention, NodeId);

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        self.0.release(self.1);
    }
}

impl Table {
    fn name_of(&self, id: NodeId) -> Option<&Name> {
        [&self.directories, &self.files, &self.older_files].iter().find_map(|names| names.get(&id))
    }
}

impl Retention {
    pub(super) fn new(overlay: Arc<Overlay>) -> Self {
        let mut table = Table::default();
        table.held.insert(NodeId::ROOT, Held { users: 1, used: 0, generation: 0 });
        Self { overlay, table: Mutex::new(table) }
    }

    /// Takes over the reference that a lookup gave. The number tells files that had one id apart.
    pub(super) fn adopt(&self, id: NodeId) -> (Pin<'_>, u64) {
        let mut guard = self.table.lock();
        let table = &mut *guard;
        table.clock += 1;
        if let Some(held) = table.held.get_mut(&id) {
            (held.users, held.used) = (held.users + 1, table.clock);
            self.overlay.forget(id, 1);
            return (Pin(self, id), held.generation);
        }
        let names = [&mut table.directories, &mut table.files, &mut table.older_files];
        let name = names.into_iter().find_map(|names| names.remove(&id));
        let generation = name.map_or(table.clock, |name| name.generation);
        table.held.insert(id, Held { users: 1, used: table.clock, generation });
        if table.held.len() > MOST_NODES.max(table.survivors + MOST_NODES / 2) {
            self.sweep(table);
        }
        (Pin(self, id), generation)
    }

    /// Finds the node again if it was let go.
    pub(super) fn pin(&self, id: NodeId) -> Result<Pin<'_>> {
        let (mut way, mut next) = (Vec::new(), id);
        let mut guard = self.table.lock();
        let table = &mut *guard;
        table.clock += 1;
        loop {
            if let Some(held) = table.held.get_mut(&next) {
                (held.users, held.used) = (held.users + 1, table.clock);
                break;
            }
            // Lowers that were changed under the mount could have made a circle.
            let name = table.name_of(next).filter(|_| way.len() <= table.directories.len());
            let name = name.ok_or(Errno::STALE)?;
            way.push((next, name.name.clone()));
            next = name.parent;
        }
        drop(guard);
        way.into_iter().rev().try_fold(Pin(self, next), |parent, (id, name)| {
            let found = self.overlay.lookup(parent.1, &name)?.ok_or(Errno::STALE)?;
            Ok(Some(self.adopt(found.id).0).filter(|pin| pin.1 == id).ok_or(Errno::STALE)?)
        })
    }

    /// A removed file gives its blocks back with its last user.
    pub(super) fn release(&self, id: NodeId) {
        let mut table = self.table.lock();
        let Some(held) = table.held.get_mut(&id) else { return };
        held.users = held.users.saturating_sub(1);
        if held.users == 0 && self.overlay.is_removed(id) {
            table.held.remove(&id);
            drop(table);
            self.overlay.forget(id, 1);
        }
    }

    fn sweep(&self, table: &mut Table) {
        if table.files.len() > MOST_NAMES {
            table.older_files = std::mem::take(&mut table.files);
        }
        let recent = table.clock.saturating_sub(MOST_NODES as u64 / 2);
        table.held.retain(|&id, held| {
            if held.users > 0 || held.used > recent {
                return true;
            }
            match self.overlay.way_back(id) {
                WayBack::Nameless => {}
                WayBack::Lookup { parent, name, kind } => {
                    let names = match kind {
                        FileKind::Directory => &mut table.directories,
                        _ => &mut table.files,
                    };
                    names.insert(id, Name { parent, name, generation: held.generation });
                }
                WayBack::Unsure => return true,
            }
            self.overlay.forget(id, 1);
            false
        });
        table.survivors = table.held.len();
    }
}
