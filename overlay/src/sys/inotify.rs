//! Watching folders with inotify.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::time::Duration;

use plyfs_host::Handle;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, Result};

use super::Event;

const EDITS: WatchFlags =
    WatchFlags::MODIFY.union(WatchFlags::ATTRIB).union(WatchFlags::CLOSE_WRITE);
const NAMES: WatchFlags = WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE);
/// A writer that never rests must not keep the reader for ever.
const MOST_EVENTS: usize = 16_384;
/// A quarter of the least that Linux gives a user.
const FEW_WATCHES: usize = 2048;

/// The user's editor needs watches too, so a quarter of their limit is taken.
static MOST_WATCHES: LazyLock<usize> = LazyLock::new(|| {
    let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
    limit.ok().and_then(|text| text.trim().parse::<usize>().ok()).map_or(0, |limit| limit / 4)
});

/// Filesystems whose files can change on another machine or in another program: NFS, SMB, CIFS,
/// SMB2, FUSE, 9P, Ceph, both AFS, Coda, Lustre, GPFS, GFS2, OCFS2 and vboxsf.
const REMOTE: [u32; 15] = [
    0x6969,
    0x517b,
    0xff53_4d42,
    0xfe53_4d42,
    0x6573_5546,
    0x0102_1997,
    0x00c3_6400,
    0x5346_414f,
    0x6b41_4653,
    0x7375_7245,
    0x0bd0_0bd0,
    0x4750_4653,
    0x0116_1970,
    0x7461_636f,
    0x786f_4256,
];

pub(crate) struct Watcher {
    inotify: OwnedFd,
    alarm: OwnedFd,
}

impl Watcher {
    pub(crate) fn new() -> Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self { inotify, alarm: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)? })
    }

    /// Fails for a folder whose changes need not pass through this kernel.
    pub(crate) fn check_reach(&self, folder: &Handle) -> Result<()> {
        let is_remote = REMOTE.contains(&(rustix::fs::fstatfs(folder)?.f_type as u32));
        if is_remote { Err(Errno::NOTSUP) } else { Ok(()) }
    }

    /// Adds a watch to the `present` ones, and returns its number.
    pub(crate) fn add(&self, folder: &Handle, present: usize) -> Result<i32> {
        if present >= FEW_WATCHES && present >= *MOST_WATCHES {
            return Err(Errno::NOSPC);
        }
        let path = format!("/proc/self/fd/{}", folder.as_fd().as_raw_fd());
        inotify::add_watch(&self.inotify, path, EDITS | NAMES | WatchFlags::EXCL_UNLINK)
    }

    pub(crate) fn remove(&self, watch: i32) {
        // It fails only if the watch has ended already.
        _ = inotify::remove_watch(&self.inotify, watch);
    }

    /// Gives `visit` the events that are queued.
    pub(crate) fn read(&self, mut visit: impl FnMut(Event<'_>)) -> Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let (mut events, mut count) = (inotify::Reader::new(&self.inotify, &mut buffer), 0);
        while count < MOST_EVENTS || !events.is_buffer_empty() {
            let event = match events.next() {
                Err(Errno::AGAIN) => break,
                event => event?,
            };
            let name = OsStr::from_bytes(event.file_name().map_or(b"", |name| name.to_bytes()));
            visit(match event.events() {
                flags if flags.contains(ReadFlags::QUEUE_OVERFLOW) => Event::Overflow,
                flags if flags.contains(ReadFlags::IGNORED) => Event::Ended(event.wd()),
                flags if flags.bits() & NAMES.bits() != 0 => Event::Renamed(event.wd(), name),
                _ => Event::Edited(event.wd(), name),
            });
            count += 1;
        }
        Ok(())
    }

    /// Returns once there is an event, after [`wake`](Self::wake), or when the time is up.
    pub(crate) fn wait(&self, longest: Option<Duration>) -> Result<()> {
        let longest = longest.and_then(|time| Timespec::try_from(time).ok());
        let mut sources = [&self.inotify, &self.alarm].map(|fd| PollFd::new(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut sources, longest.as_ref()))?;
        if !sources[1].revents().is_empty() {
            rustix::io::read(&self.alarm, &mut [0; 8])?;
        }
        Ok(())
    }

    pub(crate) fn wake(&self) {
        // It fails only if the alarm is ringing already.
        _ = rustix::io::write(&self.alarm, &1_u64.to_ne_bytes());
    }
}

impl Drop for Watcher {
    /// The last close waits some 10 ms for the kernel to free the watches, which a thread can do.
    fn drop(&mut self) {
        let Ok(stand_in) = self.alarm.try_clone() else { return };
        let inotify = std::mem::replace(&mut self.inotify, stand_in);
        _ = std::thread::Builder::new().spawn(move || drop(inotify));
    }
}
