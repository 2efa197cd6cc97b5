//! The workers on macOS, whose backends have no device to watch and name no calling thread.

use plyfs_overlay::NodeId;

use crate::protocol::{Kind, Reply, Request};

pub(crate) const WORKERS: usize = 8;

pub(crate) enum Workers {}

impl Workers {
    pub(crate) fn begin(&self, _: Kind) {
        match *self {}
    }

    pub(crate) fn listing_before(&self, _: &Request) -> Option<fn()> {
        match *self {}
    }

    pub(crate) fn before_reply(
        &self,
        _: &Request,
        _: bool,
        _: Option<&mut Reply>,
    ) -> std::io::Result<()> {
        match *self {}
    }

    pub(crate) fn end_push(&self, _: NodeId) {
        match *self {}
    }

    pub(crate) fn end(&self, _: Kind, _: u32, _: impl FnOnce()) {
        match *self {}
    }
}
