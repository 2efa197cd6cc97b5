//! Owners and modes of upper files: the real ones, or stored ones where the server may not set those.

use plyfs_layer_index::host::{Handle, Object};
use plyfs_layer_index::markers::OWNER;
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{FileKind, Result};
use rustix::io::Errno;

use crate::node::Node;
use crate::upper::Upper;
use crate::{Overlay, sys};

impl Overlay {
    /// Gives a staged file its owner. Returns whether that had to be stored in an attribute, as
    /// when a plain user copies up root's directory above a file of their own.
    pub(crate) fn give_owner(
        &self,
        upper: &Upper,
        file: &Handle,
        wanted: &StoredStat,
    ) -> Result<bool> {
        let may_store = self.index.rules().stored_owners
            && matches!(wanted.kind, Some(FileKind::File | FileKind::Directory));
        match sys::set_owner(file, Some(wanted.uid), Some(wanted.gid)) {
            Ok(()) => Ok(false),
            Err(Errno::PERM | Errno::INVAL) if may_store => {
                store(upper, file, wanted).map(|()| true)
            }
            Err(errno) => Err(errno.into()),
        }
    }

    /// Gives a staged file its mode, after its owner and data, which clear setuid bits.
    pub(crate) fn give_permissions(
        &self,
        upper: &Upper,
        file: &Handle,
        wanted: &StoredStat,
        stored: bool,
    ) -> Result<()> {
        match wanted.kind {
            Some(FileKind::Symlink) => Ok(()),
            _ if stored => upper.set_permissions(file, real_permissions(wanted)),
            _ => upper.set_permissions(file, wanted.permissions),
        }
    }

    pub(crate) fn set_owner(
        &self,
        upper: &Upper,
        node: &Node,
        file: &Handle,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> Result<()> {
        if !node.state().stored_stat {
            return Ok(sys::set_owner(file, uid, gid)?);
        }
        let old = StoredStat::of(&self.upper_metadata(upper, node, file)?);
        store(
            upper,
            file,
            &StoredStat { uid: uid.unwrap_or(old.uid), gid: gid.unwrap_or(old.gid), ..old },
        )
    }

    pub(crate) fn set_permissions(
        &self,
        upper: &Upper,
        node: &Node,
        file: &Handle,
        permissions: u32,
    ) -> Result<()> {
        if !node.state().stored_stat {
            return upper.set_permissions(file, permissions);
        }
        let new =
            StoredStat { permissions, ..StoredStat::of(&self.upper_metadata(upper, node, file)?) };
        store(upper, file, &new)?;
        self.give_permissions(upper, file, &new, true)
    }
}

fn store(upper: &Upper, file: &Handle, stat: &StoredStat) -> Result<()> {
    upper.set_marker(Object::Open(file), OWNER, stat.to_string().as_bytes())
}

/// The real file is the server's, so it must not run as its owner or group.
fn real_permissions(stored: &StoredStat) -> u32 {
    stored.permissions & 0o1777
}
