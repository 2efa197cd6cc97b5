//! Between a guest's memory and the FUSE handlers: each request is checked, decoded and given one reply.

pub(crate) mod abi;
mod decode;
mod encode;
mod host;
mod message;
mod session;

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::RwLock;
use plyfs_fusefs::handlers::{Client, Handlers};
use plyfs_fusefs::protocol::{Kind, Operation, Reply, Request};
use plyfs_fusefs::{Cache, Requests};
use plyfs_overlay::{Caller, Config, Error, NodeId, Overlay, Result};
use rustix::io::Errno;
use virtio_queue::DescriptorChain;
use vm_memory::{ByteValued, GuestMemory, GuestMemoryMmap, VolatileSlice};

use crate::buffers::{Buffers, Exchange};
use abi::{INTERRUPT, InHeader, OutHeader};
use host::Host;
use message::Message;
use session::Session;

/// How an [`Adapter`] serves.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What the guest may cache.
    pub cache: Cache,
    /// How many files the guest may hold at once. One more fails with `ENFILE`.
    pub max_nodes: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self { cache: Cache::default(), max_nodes: 1 << 20 }
    }
}

/// Answers one guest's virtiofs requests from an overlay, on any number of threads.
///
/// The guest checks permissions and applies its umask, so the process's own umask should be 0.
pub struct Adapter {
    handlers: Handlers,
    /// Each request holds it, so that none spans an unmount.
    session: RwLock<Option<Session>>,
}

impl Adapter {
    /// Serves `overlay`, which was opened from `config` and has no other client.
    pub fn new(overlay: Arc<Overlay>, config: &Config, options: Options) -> Self {
        let guest = Client::Guest { cache: options.cache, max_nodes: options.max_nodes };
        Self { handlers: Handlers::new(overlay, config, guest), session: RwLock::default() }
    }

    /// The counts of the guest's requests.
    pub fn requests(&self) -> Requests {
        self.handlers.requests()
    }

    /// Answers the request in `chain`, from any queue. Returns the length for the used ring.
    pub fn handle_chain<M>(&self, memory: &GuestMemoryMmap, chain: DescriptorChain<M>) -> u32
    where
        M: Deref<Target: GuestMemory>,
    {
        self.exchange(&Exchange::of_chain(memory, chain))
    }

    /// The same for a VMM with queues of its own: the readable and the writable parts of a chain.
    pub fn handle<'a>(&self, request: &[VolatileSlice<'a>], reply: &[VolatileSlice<'a>]) -> u32 {
        let (request, reply) = (Buffers(request.into()), Buffers(reply.into()));
        self.exchange(&Exchange { request, reply, broken: false })
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn warn(&self, error: impl std::fmt::Display) {
        self.handlers.log_failure(Kind::Other, &Error::because(Errno::IO, error.to_string()));
    }

    fn exchange(&self, exchange: &Exchange<'_>) -> u32 {
        const HEADER: usize = size_of::<OutHeader>();
        let header = exchange.request.first::<InHeader>().unwrap_or_default();
        let request = Request {
            kind: Kind::of_opcode(header.opcode),
            id: header.unique,
            caller: Caller::new(header.uid, header.gid),
            thread: header.pid,
            node: NodeId(header.nodeid),
        };
        let is_answered = request.kind != Kind::Forget && header.opcode != INTERRUPT;
        let has_header_room = exchange.reply.len() >= HEADER;
        let outcome = self.handlers.serve(&request, || {
            if exchange.broken || is_answered && !has_header_room {
                return Err(Error::because(Errno::IO, "the descriptor chain is broken"));
            }
            let room = exchange.reply.range(HEADER, usize::MAX);
            let mut message = Message::new(header, &exchange.request, room)?;
            let reply = self.answer(request, &mut message)?;
            message.encode(reply)
        });
        if !is_answered || !has_header_room {
            return 0;
        }
        let len = (HEADER + outcome.unwrap_or(0)) as u32;
        let error = outcome.err().map_or(0, |errno| -Host::THIS.errno(errno));
        exchange.reply.copy_from(OutHeader { len, error, unique: header.unique }.as_slice());
        len
    }

    fn answer(&self, mut request: Request, message: &mut Message<'_>) -> Result<Reply> {
        let (next, operation, reply) = match request.kind {
            Kind::Init => {
                let (session, agreed) = Session::start(
                    message.take()?,
                    Host::THIS.capabilities(self.handlers.capabilities()),
                )?;
                (Some(session), Operation::Init, agreed)
            }
            Kind::Destroy => (None, Operation::Destroy, Reply::Done),
            _ => {
                let session = self.session.read();
                let operation =
                    message.decode(session.as_ref().ok_or(Errno::NOTCONN)?, &mut request)?;
                return Host::THIS
                    .answer(operation, |it| self.handlers.handle(&request, it, message));
            }
        };
        let mut session = self.session.write();
        self.handlers.handle(&request, operation, message)?;
        *session = next;
        Ok(reply)
    }
}

/// Whether a request takes less time than handing it to another thread would.
#[cfg(target_os = "linux")]
pub(crate) fn is_quick(opcode: u32) -> bool {
    use Kind::{Forget, GetAttr, GetXattr, Lookup, Open, ReadLink, Release};
    let kind = Kind::of_opcode(opcode);
    matches!(kind, Forget | GetAttr | GetXattr | Lookup | Open | ReadLink | Release)
}
