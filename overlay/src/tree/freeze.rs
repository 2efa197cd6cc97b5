//! Holding requests back while the layers are read or changed as a whole.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// Each request shares one of the two locks, before it takes any other.
#[derive(Default)]
pub(crate) struct Freezer {
    reads: RwLock<()>,
    writes: RwLock<()>,
}

pub(crate) struct Frozen<'a> {
    _reads: Option<RwLockWriteGuard<'a, ()>>,
    _writes: RwLockWriteGuard<'a, ()>,
}

impl Freezer {
    /// For a request that changes nothing.
    pub(crate) fn start_read(&self) -> RwLockReadGuard<'_, ()> {
        self.reads.read()
    }

    pub(crate) fn start_write(&self) -> RwLockReadGuard<'_, ()> {
        self.writes.read()
    }

    pub(crate) fn has_frozen_writes(&self) -> bool {
        self.writes.is_locked_exclusive()
    }

    pub(crate) fn freeze_writes(&self) -> Frozen<'_> {
        Frozen { _reads: None, _writes: self.writes.write() }
    }

    /// For one who has frozen the writes.
    pub(crate) fn freeze_reads(&self, _writes: &Frozen<'_>) -> RwLockWriteGuard<'_, ()> {
        self.reads.write()
    }

    /// Reads go on until the writes that are under way, which may be long, have ended.
    pub(super) fn freeze_all(&self) -> Frozen<'_> {
        let _writes = self.writes.write();
        Frozen { _reads: Some(self.reads.write()), _writes }
    }
}
