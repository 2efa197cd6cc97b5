//! Does for a server what Linux would and macOS does not: it checks permissions and forgets nodes.

use std::ffi::OsStr;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{geteuid, getgroups};

use super::retention::{Pin, Retention};
use crate::posix::{EXECUTE, READ, Rights, WRITE};
use crate::{AttributeChange, Caller, FileKind, Metadata, NodeId, Overlay, Result};

/// What a request is about to do with a node.
pub enum Intent<'a> {
    /// Needs no right, or the right was checked on opening.
    Use,
    Access(u32),
    /// Add an entry to this directory.
    Add,
    Remove(&'a OsStr),
    /// Move this directory's entry to a directory and a name.
    Rename(&'a OsStr, NodeId, &'a OsStr),
    /// With whether it comes through an open file.
    Change(&'a mut AttributeChange, bool),
    ReadXattr(&'a OsStr),
    WriteXattr(&'a OsStr),
}

pub struct Steward {
    overlay: Arc<Overlay>,
    retention: Retention,
    /// Without it, every caller has root's rights.
    checks: bool,
    uid: u32,
    /// A request names one group, so only for the server's own user are the others known.
    groups: Vec<u32>,
}

impl Steward {
    pub fn new(overlay: Arc<Overlay>, checks: bool) -> Self {
        let groups = getgroups().unwrap_or_default().iter().map(|gid| gid.as_raw()).collect();
        let retention = Retention::new(overlay.clone());
        Self { overlay, retention, checks, uid: geteuid().as_raw(), groups }
    }

    /// Takes over the reference of a node that goes to the client, and returns its generation.
    pub fn adopt(&self, id: NodeId) -> u64 {
        self.retention.adopt(id).1
    }

    /// Holds the node until [`close`](Self::close).
    pub fn open(&self, id: NodeId) -> Result<()> {
        self.retention.pin(id).map(std::mem::forget)
    }

    pub fn close(&self, id: NodeId) {
        self.retention.release(id);
    }

    /// Refuses what `caller` may not do. The result must live until the request is done.
    pub fn admit(&self, caller: Caller, id: NodeId, intent: Intent<'_>) -> Result<Vec<Pin<'_>>> {
        let further_groups = if caller.uid == self.uid { &self.groups[..] } else { &[] };
        let rights = Rights { caller, further_groups, is_root: caller.uid == 0 || !self.checks };
        let mut pins = vec![self.retention.pin(id)?];
        let file = || self.overlay.metadata(id);
        let in_space =
            |name: &OsStr, space: &str| name.as_encoded_bytes().starts_with(space.as_bytes());
        match intent {
            Intent::Use => {}
            Intent::Access(wanted) => rights.access(&file()?, wanted)?,
            Intent::Add => rights.access(&file()?, WRITE | EXECUTE)?,
            Intent::Remove(name) => drop(self.vacate(&rights, id, name, &mut pins)?),
            Intent::Rename(name, to, new_name) => {
                pins.push(self.retention.pin(to)?);
                let moved = self.vacate(&rights, id, name, &mut pins)?.ok_or(Errno::NOENT)?;
                self.vacate(&rights, to, new_name, &mut pins)?;
                // Its `..` changes.
                if moved.kind == FileKind::Directory && to != id {
                    rights.access(&moved, WRITE)?;
                }
            }
            Intent::Change(change, is_open) => rights.change(&file()?, change, is_open)?,
            // Linux itself guards these even where it checks no modes.
            Intent::ReadXattr(name) | Intent::WriteXattr(name)
                if in_space(name, "security.") || in_space(name, "trusted.") => {}
            Intent::ReadXattr(name) if in_space(name, "system.") => {}
            Intent::WriteXattr(name) if in_space(name, "system.") => rights.own(&file()?)?,
            Intent::ReadXattr(_) => rights.access(&file()?, READ)?,
            Intent::WriteXattr(_) => rights.write_xattr(&file()?)?,
        }
        Ok(pins)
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
