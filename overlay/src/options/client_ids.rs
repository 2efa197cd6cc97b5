//! Which owners and groups a client can name.

use plyfs_layer_index::{Metadata, Result};
use rustix::process::{getegid, geteuid, getgroups};

use crate::posix::{Caller, Named, Rights};
use crate::sys;

/// Which user and group ids the client can name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientIds {
    /// All of them.
    #[default]
    All,
    /// Only the server's own user and group.
    Own,
    /// Those that the server can. It is in a user namespace, and sees the rest as the overflow id.
    AllButOverflow,
}

/// The one user of a client that cannot name all ids. The server has the same ids and groups.
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
    /// The user and group id that stand for all unmapped ones, if the others can be named.
    overflow: Option<(u32, u32)>,
}

impl User {
    pub(crate) fn of(ids: ClientIds) -> Result<Option<Self>> {
        let overflow = match ids {
            ClientIds::All => return Ok(None),
            ClientIds::Own => None,
            ClientIds::AllButOverflow => Some(sys::overflow_ids()),
        };
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let groups = getgroups()?.iter().map(|group| group.as_raw()).chain([gid]).collect();
        Ok(Some(Self { uid, gid, groups, overflow }))
    }

    pub(crate) fn can_name(&self, id: Named) -> bool {
        match (id, self.overflow) {
            (Named::User(uid), _) if uid == self.uid => true,
            (Named::Group(gid), _) if gid == self.gid => true,
            // An ACL shows an unmapped id as -1.
            (Named::User(id), Some((overflow, _))) | (Named::Group(id), Some((_, overflow))) => {
                id != overflow && id != u32::MAX
            }
            (_, None) => false,
        }
    }

    pub(crate) fn can_name_both(&self, file: &Metadata) -> bool {
        self.can_name(Named::User(file.uid)) && self.can_name(Named::Group(file.gid))
    }

    /// Whether the kernel cannot judge this user's rights to `file` from its true ids.
    pub(crate) fn is_stranger_to(&self, file: &Metadata) -> bool {
        file.uid != self.uid && !self.can_name_both(file)
    }

    pub(crate) fn rights(&self) -> Rights<'_> {
        let caller = Caller::new(self.uid, self.gid);
        Rights { caller, further_groups: &self.groups, is_root: false }
    }
}
