//! Does for a server what Linux would and macOS does not: it checks permissions and forgets nodes.
//!
//! No request reaches the engine unless its caller has the right, and its nodes are held.

mod retention;

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use plyfs_overlay::{EXECUTE, FileKind, Metadata, NodeId, Overlay, READ, Result, Rights, WRITE};
use rustix::io::Errno;
use rustix::process::{geteuid, getgroups};

use crate::protocol::{Operation, Request};
use retention::{Pin, Retention};

/// What differs between the portable mode's clients.
pub struct Platform {
    /// The longest that the client may keep a name or attributes.
    pub ttl: Duration,
    /// The `FOPEN_` flags for each open.
    pub open_flags: u32,
    /// Without it, every caller has root's rights.
    pub checks_permissions: bool,
}

pub struct Portable {
    overlay: Arc<Overlay>,
    retention: Retention,
    pub(crate) platform: Platform,
    uid: u32,
    /// A request names one group, so only for the server's own user are the others known.
    groups: Vec<u32>,
}

impl Portable {
    pub fn new(overlay: Arc<Overlay>, platform: Platform) -> Self {
        let groups = getgroups().unwrap_or_default().iter().map(|gid| gid.as_raw()).collect();
        let retention = Retention::new(overlay.clone());
        Self { overlay, retention, platform, uid: geteuid().as_raw(), groups }
    }

    /// Takes over the reference of a node that goes to the client, and returns its generation.
    pub(crate) fn adopt(&self, id: NodeId) -> u64 {
        self.retention.adopt(id).1
    }

    /// Holds the node until [`close`](Self::close).
    pub(crate) fn open(&self, id: NodeId) -> Result<()> {
        self.retention.pin(id).map(std::mem::forget)
    }

    pub(crate) fn close(&self, id: NodeId) {
        self.retention.release(id);
    }

    /// Refuses what the caller may not do. The result must live until the request is done.
    pub(crate) fn admit(
        &self,
        request: &Request,
        operation: &mut Operation,
    ) -> Result<Vec<Pin<'_>>> {
        use Operation::*;
        // These use no node.
        if matches!(operation, Forget(_) | Release | StatFs | SyncFs | Flush | Ioctl | Statx) {
            return Ok(Vec::new());
        }
        let &Request { caller, node: id, .. } = request;
        let further_groups = if caller.uid == self.uid { &self.groups[..] } else { &[] };
        let is_root = caller.uid == 0 || !self.platform.checks_permissions;
        let rights = Rights { caller, further_groups, is_root };
        let mut pins = vec![self.retention.pin(id)?];
        let file = || self.overlay.metadata(id);
        let in_space =
            |name: &OsStr, space: &str| name.as_encoded_bytes().starts_with(space.as_bytes());
        match operation {
            Lookup(_) => rights.access(&file()?, EXECUTE)?,
            Access { mask } => rights.access(&file()?, *mask & 0o7)?,
            Open { flags } | OpenDir { flags } => {
                rights.access(&file()?, wanted_by_open(*flags))?
            }
            Create { name, .. }
            | Mkdir { name, .. }
            | Mknod { name, .. }
            | Symlink { name, .. } => self.occupy(&rights, id, name)?,
            Link { file: linked, name } => {
                self.occupy(&rights, id, name)?;
                pins.push(self.retention.pin(*linked)?);
            }
            Unlink(name) | Rmdir(name) => drop(self.vacate(&rights, id, name, &mut pins)?),
            Rename { name, to, new_name, .. } => {
                pins.push(self.retention.pin(*to)?);
                let moved = self.vacate(&rights, id, name, &mut pins)?.ok_or(Errno::NOENT)?;
                self.vacate(&rights, *to, new_name, &mut pins)?;
                // Its `..` changes.
                if moved.kind == FileKind::Directory && *to != id {
                    rights.access(&moved, WRITE)?;
                }
            }
            SetAttr { change, is_open, .. } => rights.change(&file()?, change, *is_open)?,
            // Linux itself guards these even where it checks no modes.
            GetXattr { name, .. } | SetXattr { name, .. } | RemoveXattr(name)
                if in_space(name, "security.") || in_space(name, "trusted.") => {}
            GetXattr { name, .. } if in_space(name, "system.") => {}
            SetXattr { name, .. } | RemoveXattr(name) if in_space(name, "system.") => {
                rights.own(&file()?)?
            }
            GetXattr { .. } => rights.access(&file()?, READ)?,
            SetXattr { .. } | RemoveXattr(_) => rights.write_xattr(&file()?)?,
            // The rest need no right, or it was checked on opening.
            _ => {}
        }
        Ok(pins)
    }

    /// Checks that `name` may be given out. NFS asks without looking, and `mkdir -p` must hear that
    /// a name exists also where it may not write.
    fn occupy(&self, rights: &Rights<'_>, parent: NodeId, name: &OsStr) -> Result<()> {
        let dir = self.overlay.metadata(parent)?;
        rights.access(&dir, EXECUTE)?;
        if let Some(found) = self.overlay.lookup(parent, name)? {
            self.overlay.forget(found.id, 1);
            return Err(Errno::EXIST.into());
        }
        Ok(rights.access(&dir, WRITE)?)
    }

    /// Checks that `name` may be freed, and holds what has it, so that its fate is noticed.
    fn vacate<'a>(
        &'a self,
        rights: &Rights<'_>,
        parent: NodeId,
        name: &OsStr,
        pins: &mut Vec<Pin<'a>>,
    ) -> Result<Option<Metadata>> {
        let dir = self.overlay.metadata(parent)?;
        rights.access(&dir, WRITE | EXECUTE)?;
        let Some(found) = self.overlay.lookup(parent, name)? else { return Ok(None) };
        pins.push(self.retention.adopt(found.id).0);
        rights.remove(&dir, &found.metadata)?;
        Ok(Some(found.metadata))
    }
}

fn wanted_by_open(flags: u32) -> u32 {
    const FMODE_EXEC: u32 = 0x20;
    match flags as i32 & libc::O_ACCMODE {
        _ if flags & FMODE_EXEC != 0 => EXECUTE,
        libc::O_RDONLY => READ,
        libc::O_WRONLY => WRITE,
        _ => READ | WRITE,
    }
}
