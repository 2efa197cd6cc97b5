//! The names by which the files that have handles can be reached.
//!
//! Every handle of a file shares one record, and every change of a name updates it.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use rustix::io::{Errno, Result};

use super::sys;
use crate::{Device, FileKind, Metadata};

type Identity = (Device, u64);

static FILES: LazyLock<Mutex<HashMap<Identity, Weak<Known>>>> = LazyLock::new(Mutex::default);
/// Exclusive from moving a name until its record says so.
static MOVES: RwLock<()> = RwLock::new(());

#[derive(Debug)]
pub(super) struct Known {
    pub(super) identity: Identity,
    pub(super) kind: FileKind,
    places: Mutex<Vec<Place>>,
    /// Of a directory: names that it was seen to hold in just this spelling.
    pub(super) spellings: Mutex<HashSet<OsString>>,
}

#[derive(Clone, Debug)]
struct Place {
    dir: Arc<OwnedFd>,
    dir_identity: Identity,
    name: OsString,
}

/// An open directory.
pub(super) struct Directory {
    pub(super) fd: Arc<OwnedFd>,
    pub(super) known: Arc<Known>,
}

pub(super) fn hold_still() -> RwLockReadGuard<'static, ()> {
    MOVES.read()
}

pub(super) fn begin_move() -> RwLockWriteGuard<'static, ()> {
    MOVES.write()
}

fn identity(metadata: &Metadata) -> Identity {
    (metadata.filesystem, metadata.ino)
}

impl Known {
    pub(super) fn of(metadata: &Metadata) -> Arc<Self> {
        let mut files = FILES.lock();
        if files.len() == files.capacity() {
            files.retain(|_, known| known.strong_count() > 0);
            let room = files.len();
            files.reserve(room);
        }
        let slot = files.entry(identity(metadata)).or_default();
        slot.upgrade().filter(|known| known.kind == metadata.kind).unwrap_or_else(|| {
            let (places, spellings) = Default::default();
            let known = Arc::new(Self {
                identity: identity(metadata),
                kind: metadata.kind,
                places,
                spellings,
            });
            *slot = Arc::downgrade(&known);
            known
        })
    }

    /// The record of the file that `dir` has under `stored`.
    pub(super) fn at(metadata: &Metadata, dir: &Directory, stored: &OsStr) -> Arc<Self> {
        let known = Self::of(metadata);
        known.gain(dir, stored);
        known
    }

    pub(super) fn if_held(metadata: &Metadata) -> Option<Arc<Self>> {
        FILES.lock().get(&identity(metadata))?.upgrade()
    }

    /// After its last name has gone, another file may get its inode number.
    pub(super) fn retire(metadata: &Metadata) {
        FILES.lock().remove(&identity(metadata));
    }

    pub(super) fn gain(&self, dir: &Directory, stored: &OsStr) {
        self.lose(dir, stored);
        let place =
            Place { dir: dir.fd.clone(), dir_identity: dir.known.identity, name: stored.into() };
        self.places.lock().push(place);
    }

    pub(super) fn lose(&self, dir: &Directory, stored: &OsStr) {
        self.places
            .lock()
            .retain(|place| (place.dir_identity, &*place.name) != (dir.known.identity, stored));
    }

    /// Runs `call` with a directory and a name that this file has.
    pub(super) fn by_name<T>(
        &self,
        call: impl FnOnce(BorrowedFd<'_>, &OsStr) -> Result<T>,
    ) -> Result<T> {
        let (_still, places) = (hold_still(), self.places.lock().clone());
        for Place { dir, name, .. } in places.iter().rev() {
            if sys::stat_at(dir.as_fd(), name)?
                .is_some_and(|there| identity(&there) == self.identity)
            {
                return call(dir.as_fd(), name);
            }
        }
        Err(Errno::NOENT)
    }
}
