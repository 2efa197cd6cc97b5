//! Counts of the requests that reached the server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::request::{Kind, NAMES};

/// A live view of a mount's request counts.
#[derive(Clone, Debug)]
pub struct Requests(Arc<[AtomicU64]>);

impl Default for Requests {
    fn default() -> Self {
        Self(NAMES.iter().map(|_| AtomicU64::new(0)).collect())
    }
}

impl Requests {
    pub(crate) fn count(&self, kind: Kind) {
        let kind = if kind == Kind::Access { Kind::GetAttr } else { kind };
        self.0[kind as usize].fetch_add(1, Relaxed);
    }

    /// The count of each kind of request that has come, by its FUSE name in lower case.
    pub fn snapshot(&self) -> BTreeMap<&'static str, u64> {
        let counts =
            NAMES.iter().zip(self.0.iter()).map(|(&name, count)| (name, count.load(Relaxed)));
        counts.filter(|&(_, count)| count > 0).collect()
    }
}
