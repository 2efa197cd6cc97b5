//! Getting a file's data to the disk before the name that a rename gives it.
//!
//! A program may have called `syncfs` in between, which FUSE does not pass on. A file that replaces
//! another is written out at once, as ext4 does where it sees the other. One that takes a free name
//! endangers nothing old, and is written out if the program syncs its directory.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use foldhash::HashSet;
use parking_lot::Mutex;
use plyfs_layer_index::host::Access;
use plyfs_layer_index::{FileKind, Result};

use crate::node::Node;
use crate::upper::Upper;
use crate::{NodeId, Overlay, sys};

const MOST_ARRIVALS: usize = 4096;

/// The latest files that were renamed to a free name, each with its directory.
#[derive(Default)]
pub(crate) struct Arrivals(Mutex<VecDeque<(NodeId, Weak<Node>)>>);

impl Arrivals {
    pub(crate) fn note(&self, dir: NodeId, node: &Arc<Node>) {
        let mut arrivals = self.0.lock();
        if arrivals.len() == MOST_ARRIVALS {
            arrivals.pop_front();
        }
        arrivals.push_back((dir, Arc::downgrade(node)));
    }
}

impl Overlay {
    pub(crate) fn order_data(&self, upper: &Upper, node: &Arc<Node>) -> Result<()> {
        if node.kind != FileKind::File || !upper.is_durable() {
            return Ok(());
        }
        Ok(sys::order_data(&*self.upper_handle(node, Access::Read)?)?)
    }

    /// Before `dir` is synced. Each file stays noted until it is written, for a sync that races this.
    pub(crate) fn order_arrivals(&self, upper: &Upper, dir: NodeId) -> Result<()> {
        let arrived: Vec<_> =
            self.arrivals.0.lock().iter().filter(|it| it.0 == dir).cloned().collect();
        if arrived.is_empty() {
            return Ok(());
        }
        for node in arrived.iter().filter_map(|(_, node)| node.upgrade()) {
            if node.has_upper() && !node.is_removed() {
                self.order_data(upper, &node)?;
            }
        }
        let written: HashSet<_> = arrived.iter().map(|(_, node)| node.as_ptr()).collect();
        self.arrivals.0.lock().retain(|(to, node)| *to != dir || !written.contains(&node.as_ptr()));
        Ok(())
    }
}
