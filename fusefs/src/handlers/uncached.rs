//! Writes that bypass the kernel's cache.
//!
//! Whoever creates file after file only to write them, as `tar` does, gets descriptors that send each
//! `write` whole, and leave no second copy in memory. A single file is more likely to be read back.
//!
//! Others may still read or map such a file, and the kernel does not keep their pages in step with
//! the write. So those pages are dropped before it is answered. One that was changed meanwhile is
//! sent back first, and its old bytes must not undo the write.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use parking_lot::{Mutex, RwLock};
use plyfs_overlay::NodeId;

/// So many files in a row are cached, before their creator is taken to be unpacking.
const CACHED_FILES: u32 = 8;

/// The thread that created the last file, and how many it has created in a row.
#[derive(Default)]
pub(super) struct Creator(Mutex<(u32, u32)>);

impl Creator {
    /// Counts a file that `thread` has created to write, and returns whether it bypasses the cache.
    pub(super) fn is_unpacking(&self, thread: u32) -> bool {
        let mut last = self.0.lock();
        *last = (thread, if last.0 == thread { last.1.saturating_add(1) } else { 1 });
        last.1 > CACHED_FILES
    }
}

/// The bytes that are being written past the cache.
#[derive(Default)]
pub(super) struct UncachedWrites(RwLock<Vec<(NodeId, Range<u64>)>>);

/// One of them, until it is dropped.
pub(super) struct UnderWay<'a>(&'a UncachedWrites, (NodeId, Range<u64>));

impl UncachedWrites {
    pub(super) fn begin(&self, id: NodeId, range: Range<u64>) -> UnderWay<'_> {
        self.0.write().push((id, range.clone()));
        UnderWay(self, (id, range))
    }

    /// Writes pages of the cache, except for the bytes that are being written past it.
    pub(super) fn write_around(
        &self,
        (id, file): (NodeId, BorrowedFd<'_>),
        offset: u64,
        pages: &[u8],
    ) -> io::Result<usize> {
        let all = self.0.read();
        let ours = || all.iter().filter(|(other, _)| *other == id).map(|(_, range)| range);
        let (mut at, end) = (offset, offset + pages.len() as u64);
        while at < end {
            if let Some(range) = ours().find(|range| range.contains(&at)) {
                at = range.end;
                continue;
            }
            let starts = ours().map(|range| range.start).filter(|&start| start > at);
            let part =
                &pages[(at - offset) as usize..(starts.fold(end, u64::min) - offset) as usize];
            match rustix::io::retry_on_intr(|| rustix::io::pwrite(file, part, at))? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                count => at += count as u64,
            }
        }
        Ok(pages.len())
    }
}

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        let mut all = self.0.0.write();
        all.iter().position(|other| *other == self.1).map(|at| all.swap_remove(at));
    }
}

#[test]
fn pages_leave_out_only_what_is_being_written_to_their_file() {
    use std::os::fd::AsFd;
    let (writes, file) = (UncachedWrites::default(), tempfile::NamedTempFile::new().unwrap());
    let write = |pages: &[u8]| {
        assert_eq!(writes.write_around((NodeId(2), file.as_fd()), 1, pages).unwrap(), pages.len());
        std::fs::read_to_string(&file).unwrap()
    };
    std::fs::write(&file, "........").unwrap();
    let under_way = [(2, 0..2), (2, 4..5), (3, 5..6), (2, 7..20)]
        .map(|(id, range)| writes.begin(NodeId(id), range));
    assert_eq!(write(b"bcdefgh"), "..cd.fg.");
    drop(under_way);
    assert_eq!(write(b"BCDEFGH"), ".BCDEFGH");
}
