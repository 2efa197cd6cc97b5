//! What a client needs besides the handlers when fuser's NFS server stands between them.

mod apple_double;
mod sidecars;

use plyfs_overlay::{DirEntry, Result};

use crate::handlers::Handlers;
use crate::protocol::{Entry, Listed, Operation, Payload, Reply, Request};
use sidecars::{Asker, Sidecars};

/// fuser asks for 64 KiB of names, keeps those that fit the client's reply, and asks for the others
/// again. Each costs a lookup, so it is given few at a time.
const NAMES_PER_REPLY: usize = 32;

#[derive(Default)]
pub struct Nfs {
    sidecars: Sidecars,
}

impl Nfs {
    /// As [`Handlers::handle`]. `data` is that of a `WRITE`.
    pub fn handle(
        &self,
        handlers: &Handlers,
        request: &Request,
        operation: Operation,
        data: &[u8],
        payload: &mut dyn Payload,
    ) -> Result<Reply> {
        let asker = Asker { handlers, request };
        match (self.sidecars.answer(asker, &operation, data)?, &operation) {
            (Some(reply), _) => Ok(reply),
            (None, Operation::ReadDir { .. }) => {
                handlers.handle(request, operation, &mut Page { payload, room: NAMES_PER_REPLY })
            }
            (None, _) => handlers.handle(request, operation, payload),
        }
    }
}

struct Page<'a> {
    payload: &'a mut dyn Payload,
    room: usize,
}

impl Payload for Page<'_> {
    fn list(&mut self, entry: &DirEntry<'_>, node: Option<Entry>) -> Listed {
        let Some(room) = self.room.checked_sub(1) else { return Listed::NoRoom };
        self.room = room;
        self.payload.list(entry, node)
    }
}
