//! What a client may cache, and for how long.

use std::io;
use std::ops::Range;
use std::time::Duration;

use plyfs_overlay::{FileKind, Metadata, NodeId, Result};
use rustix::io::Errno;

use super::{Client, Handlers};
use crate::protocol::{Entry, Kind, Reply, Request};

/// Every change goes through the client's kernel, so nothing that it caches goes stale.
const FOREVER: Duration = Duration::from_secs(1 << 31);

const FOPEN_DIRECT_IO: u32 = 1 << 0;
const FOPEN_KEEP_CACHE: u32 = 1 << 1;

const O_ACCMODE: u32 = 3;
const O_WRONLY: u32 = 1;

const ASYNC_READ: u32 = 1 << 0;
const BIG_WRITES: u32 = 1 << 5;
const DONT_MASK: u32 = 1 << 6;
const DO_READDIRPLUS: u32 = 1 << 13;
const ASYNC_DIO: u32 = 1 << 15;
const WRITEBACK_CACHE: u32 = 1 << 16;
const PARALLEL_DIROPS: u32 = 1 << 18;
pub(crate) const POSIX_ACL: u32 = 1 << 20;
const MAX_PAGES: u32 = 1 << 22;
const CACHE_SYMLINKS: u32 = 1 << 23;
const HANDLE_KILLPRIV_V2: u32 = 1 << 28;

/// What a guest may cache. The names are virtiofsd's.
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

/// The cache of a kernel on this machine, which a server can reach between replies.
pub trait KernelCache: Send + Sync {
    /// Comes before the attributes of `id` are sent, so that who opens it finds no old pages.
    fn settle(&self, id: NodeId);

    /// Whether a `READ` that came up short must be failed, so that the kernel repeats it.
    fn spoils_short_read(&self, id: NodeId, range: Range<u64>) -> bool;

    /// Has the kernel send what was written to `range`, which may end at `u64::MAX`.
    fn flush(&self, id: NodeId, range: Range<u64>) -> io::Result<()>;

    /// Has it drop the pages of `range`. It first sends those that were written to.
    fn drop_pages(&self, id: NodeId, range: Range<u64>) -> io::Result<()>;
}

impl Client {
    pub(super) fn ttl(&self, asked: Option<Duration>) -> Duration {
        match self {
            Self::Portable(_, portable) => asked.unwrap_or(FOREVER).min(portable.platform.ttl),
            Self::Guest { cache: Cache::Auto, .. } => asked.unwrap_or(Duration::from_secs(1)),
            Self::Guest { cache: Cache::Never, .. } => asked.unwrap_or(Duration::ZERO),
            Self::Guest { .. } | Self::Linux(_) => asked.unwrap_or(FOREVER),
        }
        .min(FOREVER)
    }

    pub(super) fn kernel_cache(&self) -> Option<&dyn KernelCache> {
        match self {
            Self::Linux(cache) | Self::Portable(cache, _) => Some(&**cache),
            Self::Guest { .. } => None,
        }
    }

    pub(super) fn caches_data(&self) -> bool {
        !matches!(self, Self::Guest { cache: Cache::Metadata | Cache::Never, .. })
    }

    /// A client whose `OPEN` is declined takes that for success, caches all, and never asks again.
    pub(super) fn declines(&self, open: Kind) -> bool {
        match self {
            Self::Linux(_) | Self::Guest { cache: Cache::Always, .. } => true,
            Self::Guest { cache: Cache::Metadata, .. } => open == Kind::OpenDir,
            Self::Guest { .. } | Self::Portable(..) => false,
        }
    }
}

impl Handlers {
    /// The flags of `INIT` that the handlers want of Linux.
    pub fn capabilities(&self) -> u32 {
        // Never `ATOMIC_O_TRUNC`: it would put the truncation into the `open` that is not sent.
        let names = DO_READDIRPLUS | PARALLEL_DIROPS | CACHE_SYMLINKS | DONT_MASK;
        let data = ASYNC_READ | ASYNC_DIO | BIG_WRITES | MAX_PAGES | HANDLE_KILLPRIV_V2;
        let acls = if self.acls { POSIX_ACL } else { 0 };
        names | data | acls | if self.writeback { WRITEBACK_CACHE } else { 0 }
    }

    /// How long the client may keep the attributes of `id`, and the names in it.
    pub(super) fn ttl_of(&self, id: NodeId) -> Duration {
        self.overlay.cache_limit(id).map_or(self.ttl, |limit| limit.min(self.ttl))
    }

    pub(super) fn entry(&self, id: NodeId, generation: u64, metadata: Metadata) -> Entry {
        // Nothing can tell a guest that a direct write has cleared setuid or setgid. So it may not
        // cache them where others than the owner can write, and could then run their own code.
        let is_at_risk = matches!(self.client, Client::Guest { .. })
            && metadata.kind == FileKind::File
            && metadata.permissions & 0o6000 != 0
            && metadata.permissions & 0o022 != 0;
        let name_ttl = self.ttl_of(id);
        let attr_ttl = if is_at_risk { Duration::ZERO } else { name_ttl };
        Entry { id, generation, metadata, name_ttl, attr_ttl }
    }

    /// Nothing is opened. The reply says what becomes of the file's cached pages.
    pub(super) fn open(&self, request: &Request) -> Result<Reply> {
        if self.client.declines(request.kind) {
            return Err(Errno::NOSYS.into());
        }
        self.open_flags(request.kind, request.node).map(Reply::Opened)
    }

    /// For a file that Linux creates and opens with `flags`. `uncached` says why some bypass the cache.
    pub(super) fn flags_for_creator(&self, thread: u32, flags: u32) -> u32 {
        let is_uncached =
            flags & O_ACCMODE == O_WRONLY && !self.writeback && self.creator.is_unpacking(thread);
        FOPEN_KEEP_CACHE | if is_uncached { FOPEN_DIRECT_IO } else { 0 }
    }

    pub(super) fn open_flags(&self, kind: Kind, id: NodeId) -> Result<u32> {
        self.portable().map(|portable| portable.open(id)).transpose()?;
        Ok(match (&self.client, kind) {
            (Client::Portable(_, portable), Kind::Open | Kind::OpenDir) => {
                portable.platform.open_flags
            }
            (Client::Guest { cache: Cache::Auto, .. }, _) | (_, Kind::OpenDir) => 0,
            (client, _) if client.caches_data() => FOPEN_KEEP_CACHE,
            _ => FOPEN_DIRECT_IO,
        })
    }

    pub(super) fn release(&self, id: NodeId) -> Reply {
        self.portable().inspect(|portable| portable.close(id));
        Reply::Done
    }
}
