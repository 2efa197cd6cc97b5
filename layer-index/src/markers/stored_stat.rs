//! An owner, mode and type kept in an extended attribute, for a server that may not set the real
//! ones. The text is `uid:gid:mode[:type]`, as containers/storage writes it. Not a stable interface.

use std::fmt;

use crate::{Device, FileKind, Metadata};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredStat {
    pub uid: u32,
    pub gid: u32,
    pub permissions: u32,
    /// `None` leaves the file's real type.
    pub kind: Option<FileKind>,
    pub rdev: Device,
}

impl StoredStat {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            uid: metadata.uid,
            gid: metadata.gid,
            permissions: metadata.permissions,
            kind: Some(metadata.kind),
            rdev: metadata.rdev,
        }
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?.trim_end_matches(['\0', '\n']);
        let mut fields = text.splitn(4, ':');
        let uid = fields.next()?.parse().ok()?;
        let gid = fields.next()?.parse().ok()?;
        let mode = u32::from_str_radix(fields.next()?, 8).ok()?;
        let (kind, rdev) = match fields.next() {
            Some(kind) => parse_kind(kind).map(|(kind, rdev)| (Some(kind), rdev))?,
            None => (None, Device::default()),
        };
        let permissions = mode & 0o7777;
        Some(Self { uid, gid, permissions, kind, rdev })
    }

    pub fn apply(&self, metadata: &mut Metadata) {
        metadata.uid = self.uid;
        metadata.gid = self.gid;
        metadata.permissions = self.permissions;
        // Only a regular file can stand in for another type, and never for a directory.
        let stand_in = self.kind.filter(|&kind| kind != FileKind::Directory);
        if let (FileKind::File, Some(kind)) = (metadata.kind, stand_in) {
            metadata.kind = kind;
            metadata.rdev = self.rdev;
        }
    }
}

fn parse_kind(text: &str) -> Option<(FileKind, Device)> {
    let (name, numbers) = text.split_once('-').unwrap_or((text, "0-0"));
    let kind = match name {
        "file" => FileKind::File,
        "dir" => FileKind::Directory,
        "symlink" => FileKind::Symlink,
        "pipe" => FileKind::Fifo,
        "socket" => FileKind::Socket,
        "block" => FileKind::BlockDevice,
        "char" => FileKind::CharDevice,
        _ => return None,
    };
    let (major, minor) = numbers.split_once('-')?;
    let (major, minor) = (major.parse().ok()?, minor.parse().ok()?);
    let is_device = matches!(kind, FileKind::BlockDevice | FileKind::CharDevice);
    Some((kind, if is_device { Device { major, minor } } else { Device::default() }))
}

impl fmt::Display for StoredStat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{:04o}", self.uid, self.gid, self.permissions)?;
        let Device { major, minor } = self.rdev;
        match self.kind {
            None => Ok(()),
            Some(FileKind::File) => f.write_str(":file"),
            Some(FileKind::Directory) => f.write_str(":dir"),
            Some(FileKind::Symlink) => f.write_str(":symlink"),
            Some(FileKind::Fifo) => f.write_str(":pipe"),
            Some(FileKind::Socket) => f.write_str(":socket"),
            Some(FileKind::BlockDevice) => write!(f, ":block-{major}-{minor}"),
            Some(FileKind::CharDevice) => write!(f, ":char-{major}-{minor}"),
        }
    }
}
