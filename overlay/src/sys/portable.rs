//! What takes the place of the calls that only Linux has. Callers have a way around each refusal.

use std::ffi::OsStr;

use plyfs_host::{Handle, Object};
use plyfs_layer_index::Timestamp;
use rustix::io::{Errno, Result};

/// There is no way to open a directory that may only be searched.
pub(crate) const SEARCH: rustix::fs::OFlags = rustix::fs::OFlags::RDONLY;

/// macOS clones a file only as it creates it: see `Work::stage_clone`.
pub(crate) fn reflink(_from: &Handle, _to: &Handle) -> Result<()> {
    Err(Errno::NOTSUP)
}

pub(crate) fn copy_range(_from: &Handle, _: u64, _to: &Handle, _: u64, _: usize) -> Result<usize> {
    Err(Errno::NOTSUP)
}

pub(crate) fn allocate(_file: &Handle, _mode: u32, _: u64, _: u64) -> Result<()> {
    Err(Errno::NOTSUP)
}

pub(crate) fn order_data(file: &Handle) -> Result<()> {
    file.order()
}

pub(crate) fn start_writing(_file: &Handle) -> Result<()> {
    Ok(())
}

pub(crate) fn make_room_for_descriptors(
    _any: &Handle,
    _count: usize,
) -> Option<std::os::fd::OwnedFd> {
    None
}

pub(crate) fn kernel_always_follows_redirects() -> bool {
    false
}

pub(crate) fn may_keep_setgid(_pid: u32, _uid: u32, _group: u32) -> Option<bool> {
    None
}

pub(crate) fn is_being_killed(_id: u32) -> bool {
    false
}

pub(crate) fn has_ended(_id: u32) -> bool {
    false
}

pub(crate) fn file_handle(_dir: &Handle, _name: &OsStr) -> Result<(u8, Vec<u8>)> {
    Err(Errno::NOTSUP)
}

pub(crate) fn birth(_object: Object<'_>) -> Result<Option<Timestamp>> {
    Ok(None)
}

/// Only a mountpoint is found.
pub(crate) fn is_fixed(dir: &Handle, name: &OsStr) -> Result<bool> {
    dir.is_mount_root(name)
}
