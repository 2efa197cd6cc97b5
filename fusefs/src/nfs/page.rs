//! Keeping a listing over NFS linear.
//!
//! For each of the client's requests, fuser reads as many names as the reply could hold, and then
//! looks them up until 100 ms have passed since it began. It reads the rest again for the next
//! request. Where the reading alone takes that long, each reply has one name and costs thousands.
//! So it is given a page that it can finish.

use std::time::{Duration, Instant};

use plyfs_overlay::DirEntry;

use crate::protocol::{Entry, Listed, Payload};

/// About as many as fit the 32 KiB that macOS asks for.
const MOST_NAMES: usize = 128;
const MOST_TIME: Duration = Duration::from_millis(10);
/// fuser takes an empty reply for the end of the folder, and reads on after any other. But it stops
/// at the third `.`, and passes none to the client.
const DOTS_THAT_STOP: usize = 3;

pub(super) struct Page<'a> {
    payload: &'a mut dyn Payload,
    names: usize,
    /// When the first name came, and where the latest leaves the listing.
    progress: Option<(Instant, u64)>,
}

impl<'a> Page<'a> {
    pub(super) fn new(payload: &'a mut dyn Payload) -> Self {
        Self { payload, names: 0, progress: None }
    }
}

impl Payload for Page<'_> {
    fn list(&mut self, entry: &DirEntry<'_>, node: Option<Entry>) -> Listed {
        match self.progress {
            Some((start, position)) if self.names == MOST_NAMES || start.elapsed() > MOST_TIME => {
                let mut dot = *entry;
                (dot.name, dot.position) = (".".as_ref(), position);
                for _ in 0..DOTS_THAT_STOP {
                    self.payload.list(&dot, None);
                }
                Listed::NoRoom
            }
            _ => {
                let start = self.progress.map_or_else(Instant::now, |(start, _)| start);
                (self.names, self.progress) = (self.names + 1, Some((start, entry.position)));
                self.payload.list(entry, node)
            }
        }
    }
}
