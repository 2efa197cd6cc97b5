//! Staying in the foreground beside a kernel overlay.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use plyfs_host::{MountEntry, sys};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::backend::Backend;
use crate::mounts::{self, IfBusy};

/// Stays until the mount is gone, and unmounts it on a signal, as the FUSE server does.
pub(crate) fn watch_kernel_mount(mountpoint: &Path) -> Result<()> {
    std::env::set_current_dir("/").context("cannot leave the current folder")?;
    let signals = SignalFd::with_flags(&sys::stop_signals(), SfdFlags::SFD_CLOEXEC)?;
    let table = File::open("/proc/self/mountinfo").context("cannot watch the mount table")?;
    let device = MountEntry::device_of(mountpoint)?;
    let is_ours = |entry: &MountEntry| entry.device == device && entry.is_kernel_overlay();
    while plyfs_host::mount_table()?.iter().any(is_ours) {
        let mut events =
            [PollFd::new(&signals, PollFlags::IN), PollFd::new(&table, PollFlags::PRI)];
        retry_on_intr(|| poll(&mut events, None))?;
        if !events[0].revents().is_empty() {
            return match MountEntry::at(mountpoint)?.as_ref().is_some_and(is_ours) {
                true => mounts::unmount(mountpoint, Backend::Kernel, IfBusy::Detach),
                false => Ok(()),
            };
        }
    }
    Ok(())
}
