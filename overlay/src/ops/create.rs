//! New files and new names for them.
//!
//! A file that is right as the server creates it is made in place. Any other is finished in the
//! work folder and renamed in, so that no crash leaves it with the wrong owner or mode.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_host::{Access, Handle, Object};
use plyfs_layer_index::markers::OPAQUE;
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{Device, FileKind, Metadata, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::copy_up::{Need, Writer};
use crate::inode::{Anchor, Node, NodeId, Stat, UpperFile};
use crate::overlay::Overlay;
use crate::posix::{Caller, SETGID, SETUID, acl};
use crate::tree::{Dir, Found, Slot};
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

/// What holds a name that programs see as free.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Free {
    Empty,
    Whiteout,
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
        self.tree.check_new_name(name)?;
        // That device is a whiteout.
        if file.kind == FileKind::CharDevice && file.rdev == Device::default() {
            return Err(Errno::PERM.into());
        }
        let (_request, parent) = self.start_write(parent)?;
        let (node, real) = self.change(|writer| {
            let plan = writer.plan(&parent, file, caller)?;
            let locked = self.tree.lock([&parent])?;
            let dir = locked.dir(&parent)?;
            let (at, free) = ((dir.writable()?, name), writer.claim(dir, name)?);
            let as_server =
                writer.upper.needs_nothing_stored(&plan.stat()) && !parent.has_stored_stat();
            let (handle, stat) = if as_server && free == Free::Empty {
                (make(at, file.shape(), plan.permissions())?, Stat::Real)
            } else {
                let (staged, handle, stat) = writer.stage_new(dir, &plan, free)?;
                match free {
                    Free::Whiteout => writer.upper.replace(staged, at)?,
                    Free::Empty => writer.upper.publish(staged, at)?,
                }
                (handle, stat)
            };
            let (node, real) = writer.node_for_new(handle, stat, &plan)?;
            parent.adopt(name, &node)?;
            Ok((node, real))
        })?;
        self.tree.hand_out(&node, Some(real))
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
        let (_request, parent) = self.start_write(parent)?;
        let (node, real) = self.change(|writer| {
            let plan = writer.plan(&parent, file, caller)?;
            let (staged, handle, stat) =
                self.tree.reading(&parent, |dir| writer.stage_new(dir, &plan, Free::Empty))?;
            let (node, real) = writer.node_for_new(handle, stat, &plan)?;
            node.state().set_anchor(Some(Anchor::Parked(staged)));
            Ok((node, real))
        })?;
        self.tree.hand_out(&node, Some(real))
    }

    /// Gives the file `id` one more name.
    pub fn link(&self, id: NodeId, parent: NodeId, name: &OsStr) -> Result<Found> {
        self.tree.check_new_name(name)?;
        let (_request, node) = self.start_write(id)?;
        let parent = self.tree.inodes.get(parent)?;
        if node.is_dir() {
            return Err(Errno::PERM.into());
        }
        parent.directory()?;
        self.tree.permit_link(&node)?;
        self.tree.permit_write(&parent)?;
        self.change(|writer| {
            writer.copy_up(&node, Need::Attributes)?;
            writer.anchor_lower_data(&node)?;
            writer.copy_up(&parent, Need::Attributes)?;
            let file = self.tree.upper_handle(&node, Access::Inspect)?;
            let locked = self.tree.lock([&parent])?;
            let dir = locked.dir(&parent)?;
            let (at, free) = ((dir.writable()?, name), writer.claim(dir, name)?);
            if node.upper_file().copied {
                writer.expect_copies(dir)?;
            }
            let _no_lookups = self.tree.exclude_lookups();
            self.tree.inodes.links.share(&file.metadata()?, node.clone());
            match free {
                Free::Whiteout => {
                    writer.upper.replace(writer.upper.work().stage_link(&file)?, at)?
                }
                Free::Empty => writer.upper.link(&file, at)?,
            }
            parent.adopt(name, &node).map(drop)
        })?;
        self.tree.hand_out(&node, None)
    }
}

impl Writer<'_> {
    /// Fails unless `name` is free.
    fn claim(&self, dir: &Dir<'_>, name: &OsStr) -> Result<Free> {
        self.tree.replace_whiteout_file(dir, name)?;
        match self.tree.find(dir, name)? {
            Slot::Taken(..) => Err(Errno::EXIST.into()),
            Slot::Whiteout => Ok(Free::Whiteout),
            Slot::Empty => self.recorder.stamp_new(self.tree, dir, name).map(|()| Free::Empty),
        }
    }

    fn plan<'a>(
        &self,
        parent: &Arc<Node>,
        file: &'a NewFile<'a>,
        caller: &Caller,
    ) -> Result<Plan<'a>> {
        parent.directory()?;
        self.tree.permit_write(parent)?;
        self.copy_up(parent, Need::Attributes)?;
        let default_acl = match file.kind {
            FileKind::Symlink => None,
            _ => self.tree.xattr_of(parent, acl::DEFAULT.as_ref())?,
        };
        let ids = &self.tree.policy.ids;
        let owner = (ids.users.stored(caller.uid), ids.groups.stored(caller.gid));
        Ok(Plan { file, owner, default_acl })
    }

    /// Does by hand what the filesystem does for a file that is created in `dir` itself.
    fn stage_new(
        &self,
        dir: &Dir<'_>,
        plan: &Plan<'_>,
        free: Free,
    ) -> Result<(Staged, Handle, Stat)> {
        let parent = self.upper.node_metadata(dir.node, dir.writable()?)?;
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

        let (staged, file) = self.upper.stage(&wanted, plan.file.shape())?;
        let object = Object::Open(&file);
        if free == Free::Whiteout && is_dir {
            self.upper.set_marker(object, OPAQUE, b"y")?;
        }
        let stat = self.upper.give_owner(&file, &wanted)?;
        if let Some(default) = plan.default_acl.as_ref().filter(|_| is_dir) {
            object.set_xattr(acl::DEFAULT.as_ref(), default, XattrFlags::empty())?;
        }
        if let Some((access, _)) = &inherited {
            object.set_xattr(acl::ACCESS.as_ref(), access, XattrFlags::empty())?;
        }
        self.upper.give_permissions(&file, &wanted, stat)?;
        Ok((staged, file, stat))
    }

    fn node_for_new(
        &self,
        handle: Handle,
        stat: Stat,
        plan: &Plan<'_>,
    ) -> Result<(Arc<Node>, Metadata)> {
        let mut real = self.upper.metadata(&handle)?;
        let bare = plan.default_acl.is_none();
        // Bits that the server's own umask took.
        let missing = plan.permissions() & 0o777 & !real.permissions;
        if missing != 0 && stat == Stat::Real && bare && real.kind != FileKind::Symlink {
            real.permissions |= missing;
            self.upper.set_permissions(&handle, real.permissions)?;
        }
        if stat == Stat::Stored {
            self.upper.markers(Object::Open(&handle), &mut real)?;
        }
        let no_setid = real.permissions & (SETUID | SETGID) == 0;
        let file = UpperFile { copied: false, stat, bare, no_setid };
        let node = Node::new(real.kind, self.tree.inodes.numbering.of(&real), file.over(None));
        self.tree.cache_upper(&node, handle);
        Ok((node, real))
    }
}
