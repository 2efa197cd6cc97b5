//! New files and new names for them.
//!
//! A file that is right as the server creates it is made in place. Any other is finished in the
//! work folder and renamed in, so that no crash leaves it with the wrong owner or mode.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_layer_index::host::{Access, Handle, Object};
use plyfs_layer_index::markers::OPAQUE;
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{Device, FileKind, Metadata, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::copy_up::Need;
use crate::inode::{Node, NodeId, State, Storage};
use crate::overlay::Overlay;
use crate::posix::{Caller, SETGID, SETUID, acl};
use crate::tree::{Anchor, Dir, Found, Slot};
use crate::upper::Upper;
use crate::work::{Shape, Staged, make};

/// A file to create.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NewFile<'a> {
    /// Its type.
    pub kind: FileKind,
    /// The permission bits asked for.
    pub permissions: u32,
    /// The caller's umask. It applies unless the directory has a default ACL.
    pub umask: u32,
    /// The device that a device file stands for.
    pub rdev: Device,
    /// The target of a symlink.
    pub target: &'a OsStr,
}

impl NewFile<'_> {
    /// A file with no umask, device number or target.
    pub fn new(kind: FileKind, permissions: u32) -> Self {
        Self { kind, permissions, umask: 0, rdev: Device::default(), target: OsStr::new("") }
    }

    fn shape(&self) -> Shape<'_> {
        Shape { kind: self.kind, rdev: self.rdev, target: self.target }
    }
}

/// A new file with what its directory passes on to it.
struct Plan<'a> {
    file: &'a NewFile<'a>,
    /// The caller's ids, as they are stored.
    owner: (u32, u32),
    default_acl: Option<Vec<u8>>,
}

impl Plan<'_> {
    fn stat(&self) -> StoredStat {
        let ((uid, gid), permissions) = (self.owner, self.permissions());
        StoredStat { uid, gid, permissions, kind: Some(self.file.kind), rdev: self.file.rdev }
    }

    fn permissions(&self) -> u32 {
        let allowed = if self.file.kind == FileKind::Directory { 0o1777 } else { 0o7777 };
        let umask = if self.default_acl.is_some() { 0 } else { self.file.umask & 0o777 };
        self.file.permissions & allowed & !umask
    }
}

impl Overlay {
    /// Creates a file of any type, owned by `caller`.
    pub fn create(
        &self,
        parent: NodeId,
        name: &OsStr,
        file: &NewFile<'_>,
        caller: &Caller,
    ) -> Result<Found> {
        self.check_new_name(name)?;
        // That device is a whiteout.
        if file.kind == FileKind::CharDevice && file.rdev == Device::default() {
            return Err(Errno::PERM.into());
        }
        let _admitted = self.gate.admit_change();
        let parent = self.nodes.get(parent)?;
        let (node, real) = self.change(|upper| {
            let plan = self.plan(upper, &parent, file, caller)?;
            let locked = self.lock([&parent])?;
            let dir = locked.dir(&parent)?;
            let (at, over_whiteout) = ((dir.writable()?, name), self.claim(dir, name)?);
            let as_server = self.needs_nothing_stored(&plan.stat()) && !parent.state().stored_stat;
            let (handle, stored) = if as_server && !over_whiteout {
                (make(at, file.shape(), plan.permissions())?, false)
            } else {
                let (staged, handle, stored) = self.stage_new(upper, dir, &plan, over_whiteout)?;
                if over_whiteout {
                    upper.replace(staged, at)?
                } else {
                    upper.publish(staged, at)?
                }
                (handle, stored)
            };
            let (node, real) = self.node_for_new(upper, handle, stored, &plan)?;
            parent.adopt(name, &node)?;
            Ok((node, real))
        })?;
        self.hand_out(&node, Some(real))
    }

    /// Creates a regular file without a name, as `O_TMPFILE` does. [`link`](Self::link) gives it one.
    pub fn create_unnamed(
        &self,
        parent: NodeId,
        file: &NewFile<'_>,
        caller: &Caller,
    ) -> Result<Found> {
        if file.kind != FileKind::File {
            return Err(Errno::INVAL.into());
        }
        let _admitted = self.gate.admit_change();
        let parent = self.nodes.get(parent)?;
        let (node, real) = self.change(|upper| {
            let plan = self.plan(upper, &parent, file, caller)?;
            let (staged, handle, stored) =
                self.reading(&parent, |dir| self.stage_new(upper, dir, &plan, false))?;
            let (node, real) = self.node_for_new(upper, handle, stored, &plan)?;
            node.state().set_anchor(Some(Anchor::Parked(staged)));
            Ok((node, real))
        })?;
        self.hand_out(&node, Some(real))
    }

    /// Gives the file `id` one more name.
    pub fn link(&self, id: NodeId, parent: NodeId, name: &OsStr) -> Result<Found> {
        self.check_new_name(name)?;
        let _admitted = self.gate.admit_change();
        let (node, parent) = (self.nodes.get(id)?, self.nodes.get(parent)?);
        if node.is_dir() {
            return Err(Errno::PERM.into());
        }
        parent.directory()?;
        self.permit_link(&node)?;
        self.permit_write(&parent)?;
        self.change(|upper| {
            self.copy_up(upper, &node, Need::Attributes)?;
            self.anchor_lower_data(upper, &node)?;
            self.copy_up(upper, &parent, Need::Attributes)?;
            let file = self.upper_handle(&node, Access::Inspect)?;
            let locked = self.lock([&parent])?;
            let dir = locked.dir(&parent)?;
            let (at, over_whiteout) = ((dir.writable()?, name), self.claim(dir, name)?);
            if node.state().copied {
                self.expect_copies(upper, dir)?;
            }
            let _no_lookups = self.identifying.write();
            self.links.share(&file.metadata()?, node.clone());
            match over_whiteout {
                true => upper.replace(upper.work().stage_link(&file)?, at)?,
                false => upper.link(&file, at)?,
            }
            parent.adopt(name, &node).map(drop)
        })?;
        self.hand_out(&node, None)
    }

    /// Fails unless `name` is free. Returns whether a whiteout holds it.
    fn claim(&self, dir: &Dir<'_>, name: &OsStr) -> Result<bool> {
        self.replace_whiteout_file(dir, name)?;
        match self.find(dir, name)? {
            Slot::Taken(..) => Err(Errno::EXIST.into()),
            Slot::Whiteout => Ok(true),
            Slot::Empty => self.stamp_new(dir, name).map(|()| false),
        }
    }

    fn plan<'a>(
        &self,
        upper: &Upper,
        parent: &Arc<Node>,
        file: &'a NewFile<'a>,
        caller: &Caller,
    ) -> Result<Plan<'a>> {
        parent.directory()?;
        self.permit_write(parent)?;
        self.copy_up(upper, parent, Need::Attributes)?;
        let default_acl = match file.kind {
            FileKind::Symlink => None,
            _ => self.xattr_of(parent, acl::DEFAULT.as_ref())?,
        };
        let ids = &self.policy.ids;
        let owner = (ids.users.stored(caller.uid), ids.groups.stored(caller.gid));
        Ok(Plan { file, owner, default_acl })
    }

    /// Does by hand what the filesystem does for a file that is created in `dir` itself.
    fn stage_new(
        &self,
        upper: &Upper,
        dir: &Dir<'_>,
        plan: &Plan<'_>,
        opaque: bool,
    ) -> Result<(Staged, Handle, bool)> {
        let parent = self.upper_metadata(upper, dir.node, dir.writable()?)?;
        let is_dir = plan.file.kind == FileKind::Directory;
        let inherits_group = parent.permissions & SETGID != 0;
        let inherited = plan
            .default_acl
            .as_ref()
            .map(|default| acl::inherit(default, plan.permissions()))
            .transpose()?;
        let permissions =
            inherited.as_ref().map_or(plan.permissions(), |(_, permissions)| *permissions);
        let wanted = StoredStat {
            gid: if inherits_group { parent.gid } else { plan.owner.1 },
            permissions: if inherits_group && is_dir { permissions | SETGID } else { permissions },
            ..plan.stat()
        };

        let (staged, file) = self.stage(upper, &wanted, plan.file.shape())?;
        let object = Object::Open(&file);
        if opaque && is_dir {
            upper.set_marker(object, OPAQUE, b"y")?;
        }
        let stored = self.give_owner(upper, &file, &wanted)?;
        if let Some(default) = plan.default_acl.as_ref().filter(|_| is_dir) {
            object.set_xattr(acl::DEFAULT.as_ref(), default, XattrFlags::empty())?;
        }
        if let Some((access, _)) = &inherited {
            object.set_xattr(acl::ACCESS.as_ref(), access, XattrFlags::empty())?;
        }
        self.give_permissions(upper, &file, &wanted, stored)?;
        Ok((staged, file, stored))
    }

    fn node_for_new(
        &self,
        upper: &Upper,
        handle: Handle,
        stored: bool,
        plan: &Plan<'_>,
    ) -> Result<(Arc<Node>, Metadata)> {
        let mut real = upper.metadata(&handle)?;
        let mut state = State::new(self.numbering.of(&real), Storage::Upper, None);
        (state.stored_stat, state.bare) = (stored, plan.default_acl.is_none());
        // Bits that the server's own umask took.
        let missing = plan.permissions() & 0o777 & !real.permissions;
        if missing != 0 && !stored && state.bare && real.kind != FileKind::Symlink {
            real.permissions |= missing;
            upper.set_permissions(&handle, real.permissions)?;
        }
        if stored {
            upper.markers(Object::Open(&handle), &mut real)?;
        }
        state.no_setid = real.permissions & (SETUID | SETGID) == 0;
        let node = Node::new(real.kind, state);
        self.cache_upper(&node, handle);
        Ok((node, real))
    }
}
