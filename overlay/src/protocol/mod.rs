//! What the adapters of the FUSE protocol share, on `/dev/fuse` and on virtiofs. Numbers are Linux's.
#![allow(missing_docs, reason = "only for plyfs's own adapters")]

mod privileges;
mod report;
mod requests;
mod retention;
mod steward;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use rustix::io::Errno;

pub use crate::{EXECUTE, READ, WRITE, catch_panic as guarded, granted_to_root, work_for};
use crate::{FileKind, NewFile, RenameMode, Result, Seek, XattrMode};
pub use privileges::Privileges;
pub use report::Report;
pub use requests::{Kind, Requests};
pub use retention::Pin;
pub use steward::{Intent, Steward};

/// Every change goes through the client's kernel, so nothing that it caches goes stale.
pub const FOREVER: Duration = Duration::from_secs(1 << 31);
/// The reply has 32 bits for the count, and a whole number of blocks can still be shared.
pub const LONGEST_COPY: u64 = 1 << 30;

pub fn new_file(kind: FileKind, mode: u32, umask: u32) -> NewFile<'static> {
    NewFile { umask, ..NewFile::new(kind, mode & 0o7777) }
}

pub fn rename_mode(flags: u32) -> Result<RenameMode> {
    let modes = [RenameMode::Replace, RenameMode::NoReplace, RenameMode::Exchange];
    Ok(*modes.get(flags as usize).ok_or(Errno::INVAL)?)
}

pub fn xattr_mode(flags: u32) -> Result<XattrMode> {
    let modes = [XattrMode::Set, XattrMode::Create, XattrMode::Replace];
    Ok(*modes.get(flags as usize).ok_or(Errno::INVAL)?)
}

pub fn seek_target(offset: i64, whence: u32) -> Result<(u64, Seek)> {
    let what = match whence {
        3 => Seek::Data,
        4 => Seek::Hole,
        _ => return Err(Errno::INVAL.into()),
    };
    Ok((offset.try_into().map_err(|_| Errno::NXIO)?, what))
}

/// Whether a `WRITE` with these flags of `open` must be synced, and if so, whether its data alone.
/// The client sends an `FSYNC` after a write through its cache, but not after each direct one.
pub fn sync_after_write(flags: u32, is_uncached: bool) -> Option<bool> {
    const DSYNC: u32 = 0o10_000;
    const SYNC: u32 = 0o4_000_000;
    #[cfg(target_os = "linux")]
    let is_uncached = is_uncached || flags & libc::O_DIRECT as u32 != 0;
    (is_uncached && flags & DSYNC != 0).then_some(flags & SYNC == 0)
}

pub fn xattr_list(names: &[OsString]) -> Vec<u8> {
    names.iter().flat_map(|name| name.as_bytes().iter().chain(&[0])).copied().collect()
}
