//! The workers on macOS, whose backends have no device to watch and name no calling thread.

use crate::protocol::Kind;

pub(crate) const WORKERS: usize = 8;

pub(crate) enum Workers {}

impl Workers {
    pub(crate) fn begin(&self, _: Kind) {
        match *self {}
    }

    pub(crate) fn end(&self, _: Kind, _: u32, _: impl FnOnce()) {
        match *self {}
    }
}
