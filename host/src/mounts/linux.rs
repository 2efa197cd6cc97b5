//! The mount table, from `/proc/self/mountinfo`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::{MountEntry, decode, kind_of};

/// Every mount that this process can see, oldest first.
pub fn mount_table() -> io::Result<Vec<MountEntry>> {
    // Room for most tables, since each read makes the kernel find its place again.
    let mut text = Vec::with_capacity(16 * 1024);
    File::open("/proc/self/mountinfo")?.read_to_end(&mut text)?;
    let lines = text.split(|&byte| byte == b'\n');
    Ok(lines.filter_map(MountEntry::parse).collect())
}

impl MountEntry {
    /// The mount that shows at the canonical path `mountpoint`, if one is rooted there.
    pub fn at(mountpoint: &Path) -> io::Result<Option<Self>> {
        let device = Self::device_of(mountpoint);
        let mut mounts = mount_table()?.into_iter().filter(|entry| entry.mountpoint == mountpoint);
        match device {
            Ok(device) => Ok(mounts.rfind(|entry| entry.device == device)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(error),
            // A mount whose disk has failed answers nothing, and must still be found.
            Err(error) => mounts.next_back().map(Some).ok_or(error),
        }
    }

    /// The device that holds the directory `path`. Works on a dead or foreign FUSE mount too.
    pub fn device_of(path: &Path) -> io::Result<(u32, u32)> {
        let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        Ok((found.stx_dev_major, found.stx_dev_minor))
    }

    /// Reads one line of the table.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ');
        let (major, minor) = str::from_utf8(fields.nth(2)?).ok()?.split_once(':')?;
        let mountpoint = decode(fields.nth(1)?).into();
        fields.find(|field| *field == b"-")?;
        let (kind, source) = (decode(fields.next()?), decode(fields.next()?));
        Some(Self {
            device: (major.parse().ok()?, minor.parse().ok()?),
            mountpoint,
            kind: kind_of(kind, &source),
            source,
            options: fields.next()?.to_vec(),
        })
    }
}
