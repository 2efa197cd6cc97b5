//! What the server has done for its guest so far.

use std::sync::Arc;

use anyhow::Result;
use plyfs_overlay::Overlay;
use plyfs_server::Activity;
use plyfs_virtiofs::Requests;

use crate::output::{self, Format};

#[derive(Clone)]
pub(super) struct Reporter {
    pub overlay: Arc<Overlay>,
    pub requests: Requests,
    pub format: Format,
}

impl Reporter {
    pub(super) fn print(&self) -> Result<()> {
        let served = Activity::of(&self.overlay, self.requests.snapshot());
        let requests: u64 = served.requests.iter().flat_map(|counts| counts.values()).sum();
        let [copy_ups, nodes] = [served.copy_ups, served.nodes].map(Option::unwrap_or_default);
        let text = format!("requests: {requests}, copy-ups: {copy_ups}, nodes: {nodes}\n");
        output::print(self.format, &served, text)
    }
}
