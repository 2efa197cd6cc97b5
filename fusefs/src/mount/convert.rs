//! Between fuser's types and the engine's.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileType, INodeNo, TimeOrNow};
use plyfs_overlay::{FileKind, Metadata, NewTime, Timestamp};

/// fuser takes the node id of a lookup from `ino`, which is why that is given apart.
pub(super) fn attr(metadata: &Metadata, ino: u64) -> FileAttr {
    FileAttr {
        size: metadata.size,
        blocks: metadata.blocks,
        atime: system_time(metadata.atime),
        mtime: system_time(metadata.mtime),
        ctime: system_time(metadata.ctime),
        perm: metadata.permissions as u16,
        nlink: metadata.nlink,
        uid: metadata.uid,
        gid: metadata.gid,
        rdev: crate::sys::pack_device(metadata.rdev),
        blksize: metadata.block_size,
        ..blank_attr(ino, metadata.kind)
    }
}

pub(super) fn blank_attr(ino: u64, kind: FileKind) -> FileAttr {
    FileAttr {
        ino: INodeNo(ino),
        size: 0,
        blocks: 0,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind: match kind {
            FileKind::File => FileType::RegularFile,
            FileKind::Directory => FileType::Directory,
            FileKind::Symlink => FileType::Symlink,
            FileKind::Fifo => FileType::NamedPipe,
            FileKind::Socket => FileType::Socket,
            FileKind::CharDevice => FileType::CharDevice,
            FileKind::BlockDevice => FileType::BlockDevice,
        },
        perm: 0,
        nlink: 0,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 0,
        flags: 0,
    }
}

fn system_time(time: Timestamp) -> SystemTime {
    let whole = Duration::from_secs(time.seconds.unsigned_abs());
    let seconds = if time.seconds < 0 {
        UNIX_EPOCH.checked_sub(whole)
    } else {
        UNIX_EPOCH.checked_add(whole)
    };
    let seconds = seconds.unwrap_or(UNIX_EPOCH);
    seconds.checked_add(Duration::from_nanos(time.nanoseconds.into())).unwrap_or(seconds)
}

pub(super) fn new_time(time: TimeOrNow) -> NewTime {
    const BILLION: i128 = 1_000_000_000;
    let TimeOrNow::SpecificTime(time) = time else {
        return NewTime::Now;
    };
    let nanoseconds = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    NewTime::At(Timestamp {
        seconds: nanoseconds.div_euclid(BILLION) as i64,
        nanoseconds: nanoseconds.rem_euclid(BILLION) as u32,
    })
}
