//! What the server has done for its guest so far.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use plyfs_overlay::Overlay;
use plyfs_virtiofs::Requests;
use serde::Serialize;

use crate::output::{self, Format};

#[derive(Clone)]
pub(super) struct Reporter {
    pub overlay: Arc<Overlay>,
    pub requests: Requests,
    pub format: Format,
}

#[derive(Serialize)]
struct Served {
    requests: BTreeMap<&'static str, u64>,
    copy_ups: u64,
    copied_bytes: u64,
    nodes: u64,
    descriptors: u64,
}

impl Reporter {
    pub(super) fn print(&self) -> Result<()> {
        let counters = self.overlay.counters();
        let served = Served {
            requests: self.requests.snapshot(),
            copy_ups: counters.copy_ups,
            copied_bytes: counters.copied_bytes,
            nodes: counters.nodes,
            descriptors: counters.descriptors,
        };
        output::print(self.format, &served, &served)
    }
}

impl fmt::Display for Served {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requests: u64 = self.requests.values().sum();
        writeln!(f, "requests: {requests}, copy-ups: {}, nodes: {}", self.copy_ups, self.nodes)
    }
}
