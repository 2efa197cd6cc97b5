//! Holding requests back while the layers are read or changed as a whole.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

#[derive(Default)]
pub(crate) struct Gate {
    requests: RwLock<()>,
    changes: RwLock<()>,
    /// Keeps a closing from waiting behind a hold, with every reader waiting behind it.
    turn: parking_lot::Mutex<()>,
}

pub(crate) struct Shut<'a> {
    _lock: RwLockWriteGuard<'a, ()>,
    _turn: parking_lot::MutexGuard<'a, ()>,
}

impl Gate {
    /// The first lock of every request.
    pub(crate) fn admit(&self) -> RwLockReadGuard<'_, ()> {
        self.requests.read()
    }

    pub(crate) fn admit_change(&self) -> RwLockReadGuard<'_, ()> {
        self.changes.read()
    }

    pub(crate) fn hold_changes(&self) -> Shut<'_> {
        let _turn = self.turn.lock();
        Shut { _lock: self.changes.write(), _turn }
    }

    pub(crate) fn hold_requests(&self) -> Shut<'_> {
        let _turn = self.turn.lock();
        Shut { _lock: self.requests.write(), _turn }
    }
}
