//! What a client needs besides the handlers when fuser's NFS server stands between them.

mod apple_double;
mod page;
mod sidecars;

use plyfs_overlay::Result;

use crate::handlers::Handlers;
use crate::protocol::{Operation, Payload, Reply, Request};
use page::Page;
use sidecars::{Asker, Sidecars};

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
                handlers.handle(request, operation, &mut Page::new(payload))
            }
            (None, _) => handlers.handle(request, operation, payload),
        }
    }
}
