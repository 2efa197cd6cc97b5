//! What every request goes through: checking its frame, counting it, and sending one reply.
//!
//! The messages are fuse-backend-rs's. Its `Server` is not used, because it knows no `SYNCFS`,
//! `TMPFILE` or `COPY_FILE_RANGE`, and leaves a malformed request without an answer.

mod data;
mod message;
mod names;
mod operations;
mod session;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{InHeader, OutHeader};
use parking_lot::RwLock;
use plyfs_overlay::protocol::{FOREVER, Kind, Privileges, Report, guarded};
use plyfs_overlay::{Config, Error, Overlay, Result};
use rustix::io::Errno;
use virtio_queue::DescriptorChain;
use vm_memory::{ByteValued, GuestMemory, GuestMemoryMmap, VolatileSlice};

use crate::Requests;
use crate::buffers::{Buffers, Exchange};
pub(crate) use message::is_quick;
use message::{Reply, Request, kind_of, op};
use session::Session;

/// What the guest may cache. The names are virtiofsd's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cache {
    /// Everything, for ever. No `OPEN` is sent.
    #[default]
    Always,
    /// Names and attributes for a second, and data until the next `open`.
    Auto,
    /// Names and attributes for ever, and no data.
    Metadata,
    /// Nothing.
    Never,
}

impl Cache {
    fn holds_data(self) -> bool {
        matches!(self, Self::Always | Self::Auto)
    }
}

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
    overlay: Arc<Overlay>,
    options: Options,
    /// How long the guest may keep a name or attributes.
    ttl: Duration,
    acls: bool,
    /// Each request holds it, so that none spans an unmount.
    session: RwLock<Option<Session>>,
    requests: Requests,
    report: Report,
    privileges: Privileges,
}

impl Adapter {
    /// Serves `overlay`, which was opened from `config` and has no other client.
    pub fn new(overlay: Arc<Overlay>, config: &Config, options: Options) -> Self {
        let ttl = match options.cache {
            Cache::Always | Cache::Metadata => FOREVER,
            Cache::Auto => Duration::from_secs(1),
            Cache::Never => Duration::ZERO,
        };
        Self {
            overlay,
            options,
            ttl: config.cache_timeout.unwrap_or(ttl).min(FOREVER),
            acls: !config.no_acl && !config.no_xattrs,
            session: RwLock::default(),
            requests: Requests::default(),
            report: Report::default(),
            privileges: Privileges::default(),
        }
    }

    /// The counts of the guest's requests.
    pub fn requests(&self) -> Requests {
        self.requests.clone()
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

    pub(crate) fn warn(&self, error: impl std::fmt::Display) {
        self.report.failed(Kind::Other, &Error::because(Errno::IO, error.to_string()));
    }

    fn exchange(&self, exchange: &Exchange<'_>) -> u32 {
        const HEADER: usize = size_of::<OutHeader>();
        let header = exchange.request.first::<InHeader>().unwrap_or_default();
        let kind = kind_of(header.opcode);
        self.requests.count(kind);
        let answered = !matches!(header.opcode, op::FORGET | op::BATCH_FORGET | op::INTERRUPT);
        let has_header_room = exchange.reply.len() >= HEADER;
        let room = exchange.reply.range(HEADER, usize::MAX);
        let outcome = guarded(|| {
            if exchange.broken || answered && !has_header_room {
                return Err(Error::because(Errno::IO, "the descriptor chain is broken"));
            }
            match self.dispatch(&mut Request::new(header, &exchange.request, &room)?)? {
                Reply::Bytes(bytes) if bytes.len() > room.len() => Err(message::no_room()),
                Reply::Bytes(bytes) => {
                    room.copy_from(&bytes);
                    Ok(bytes.len())
                }
                Reply::InPlace(length) => Ok(length),
            }
        });
        let (length, errno) = match outcome {
            Ok(length) => (length, 0),
            Err(error) => {
                self.report.failed(kind, &error);
                (0, error.errno())
            }
        };
        if !answered || !has_header_room {
            return 0;
        }
        let len = (HEADER + length) as u32;
        exchange
            .reply
            .copy_from(OutHeader { len, error: -errno, unique: header.unique }.as_slice());
        len
    }

    fn dispatch(&self, request: &mut Request<'_>) -> Result<Reply> {
        match request.header.opcode {
            op::INIT => self.start_session(request),
            op::DESTROY => {
                self.replace_session(None);
                Ok(Reply::EMPTY)
            }
            _ => match &*self.session.read() {
                Some(session) => self.operate(session, request),
                None => Err(Errno::NOTCONN.into()),
            },
        }
    }
}
