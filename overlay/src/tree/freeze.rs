//! Holding requests back while the layers are read or changed as a whole.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// Each request takes one of the two locks, before any other.
#[derive(Default)]
pub(crate) struct Gate {
    reads: RwLock<()>,
    changes: RwLock<()>,
}

pub(crate) struct Shut<'a> {
    _reads: Option<RwLockWriteGuard<'a, ()>>,
    _changes: RwLockWriteGuard<'a, ()>,
}

impl Gate {
    /// For a request that changes nothing.
    pub(crate) fn admit(&self) -> RwLockReadGuard<'_, ()> {
        self.reads.read()
    }

    pub(crate) fn admit_change(&self) -> RwLockReadGuard<'_, ()> {
        self.changes.read()
    }

    pub(crate) fn holds_changes(&self) -> bool {
        self.changes.is_locked_exclusive()
    }

    pub(crate) fn hold_changes(&self) -> Shut<'_> {
        Shut { _reads: None, _changes: self.changes.write() }
    }

    /// Reads go on until the changes that are under way, which may be long, have ended.
    pub(crate) fn hold_requests(&self) -> Shut<'_> {
        let _changes = self.changes.write();
        Shut { _reads: Some(self.reads.write()), _changes }
    }
}
