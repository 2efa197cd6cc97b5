//! Owners, modes and types of upper files: the real ones, or stored ones where the server may not
//! set those.
//!
//! By default a stored owner is a last resort, as when a plain user copies up root's directory above
//! a file of their own. Under `xattr_permissions` all files stay the server's, and one that cannot
//! hold attributes or cannot be made is a regular file that stands in for it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use plyfs_host::{Access, Handle, Object, PORTABLE};
use plyfs_layer_index::markers::OWNER;
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{Device, FileKind, Metadata, Result, StatOverride};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::Upper;
use crate::inode::{Node, Stat};
use crate::sys;
use crate::work::{Shape, Staged};

impl Upper {
    /// Stages an empty file that is to become `wanted`, or a stand-in for it.
    pub(crate) fn stage(&self, wanted: &StoredStat, shape: Shape<'_>) -> Result<(Staged, Handle)> {
        if self.needs_stand_in(wanted) {
            return stage_stand_in(self, shape.target);
        }
        if !self.overrides() || holds_attributes(shape.kind) {
            return self.work().stage(shape);
        }
        let real = self.work().stage(shape).and_then(|(staged, file)| {
            file.set_owner(Some(wanted.uid), Some(wanted.gid))?;
            Ok((staged, file))
        });
        match real {
            Err(error) if error.is(Errno::PERM) || error.is(Errno::INVAL) => {
                stage_stand_in(self, shape.target)
            }
            other => other,
        }
    }

    /// Whether a new file that the server simply creates would be `wanted`. Under
    /// `xattr_permissions`, fuse-overlayfs 1.10 cannot read a file that lacks the attribute.
    pub(crate) fn needs_nothing_stored(&self, wanted: &StoredStat) -> bool {
        let is_device = matches!(wanted.kind, Some(FileKind::CharDevice | FileKind::BlockDevice));
        (wanted.uid, wanted.gid) == self.identity
            && !(self.overrides() && (is_device || wanted.kind.is_some_and(holds_attributes)))
            && !self.needs_stand_in(wanted)
    }

    /// macOS makes a socket only by binding one, to a short path.
    fn needs_stand_in(&self, wanted: &StoredStat) -> bool {
        PORTABLE && wanted.kind == Some(FileKind::Socket) && self.rules.stored_owners
    }

    /// Gives a staged file its owner.
    pub(crate) fn give_owner(&self, file: &Handle, wanted: &StoredStat) -> Result<Stat> {
        // Only a regular file or a directory is opened for more than its attributes.
        let can_store =
            wanted.kind.is_some_and(holds_attributes) || file.access() > Access::Inspect;
        let stands_in = can_store && !wanted.kind.is_some_and(holds_attributes);
        if stands_in || self.overrides() && can_store && !self.needs_nothing_stored(wanted) {
            return self.store(file, wanted).map(|()| Stat::Stored);
        }
        match file.set_owner(Some(wanted.uid), Some(wanted.gid)) {
            Ok(()) => Ok(Stat::Real),
            Err(Errno::PERM | Errno::INVAL) if can_store && self.rules.stored_owners => {
                self.store(file, wanted).map(|()| Stat::Stored)
            }
            Err(errno) => Err(errno.into()),
        }
    }

    /// Gives a staged file its mode, after its owner and data, which clear setuid bits.
    pub(crate) fn give_permissions(
        &self,
        file: &Handle,
        wanted: &StoredStat,
        stat: Stat,
    ) -> Result<()> {
        // The real file is the server's, so it must not run as its owner or group.
        let harmless = wanted.permissions & 0o1777;
        match wanted.kind {
            Some(FileKind::Symlink) => Ok(()),
            _ if stat == Stat::Real => self.set_permissions(file, wanted.permissions),
            _ if self.overrides() => self.set_permissions(file, harmless | owner_needs(wanted)),
            _ => self.set_permissions(file, harmless),
        }
    }

    /// Stores a `change` of owner or mode, or has it `really` made.
    pub(crate) fn set_stat(
        &self,
        node: &Node,
        file: &Handle,
        change: impl FnOnce(&mut StoredStat),
        really: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let stored = node.has_stored_stat();
        let may_begin_storing = self.overrides() && holds_attributes(node.kind);
        if !stored && !may_begin_storing {
            return really();
        }
        let mut new = StoredStat::of(&self.node_metadata(node, file)?);
        change(&mut new);
        self.store(file, &new)?;
        node.edit_upper_file(|file| file.stat = Stat::Stored);
        self.give_permissions(file, &new, Stat::Stored)
    }

    pub(crate) fn change_mode(&self, node: &Node, file: &Handle, permissions: u32) -> Result<()> {
        node.edit_upper_file(|file| file.no_setid = false);
        let really = || self.set_permissions(file, permissions);
        self.set_stat(node, file, |stat| stat.permissions = permissions, really)
    }

    /// The attributes of the upper `file` of `node`, with any stored owner.
    pub(crate) fn node_metadata(&self, node: &Node, file: &Handle) -> Result<Metadata> {
        let mut real = self.metadata(file)?;
        if node.has_stored_stat() {
            self.markers(Object::Open(file), &mut real)?;
        }
        Ok(real)
    }

    /// Whether a refused change of owner could be stored once `node` is a stand-in.
    pub(crate) fn could_stand_in(&self, node: &Node) -> bool {
        self.overrides() && !holds_attributes(node.kind) && !node.has_stored_stat()
    }

    /// Stages what stands for the symlink or special file `old`, whose attributes are `real`.
    pub(crate) fn stage_stand_in_for(
        &self,
        old: &Handle,
        real: &Metadata,
    ) -> Result<(Staged, Handle)> {
        let target = (real.kind == FileKind::Symlink).then(|| old.link_target()).transpose()?;
        let (staged, file) = stage_stand_in(self, &target.unwrap_or_default())?;
        let wanted = StoredStat::of(real);
        self.store(&file, &wanted)?;
        self.give_permissions(&file, &wanted, Stat::Stored)?;
        sys::restore_times(&file, real)?;
        Ok((staged, file))
    }

    fn overrides(&self) -> bool {
        self.rules.stat_override.is_some()
    }

    pub(crate) fn store(&self, file: &Handle, stat: &StoredStat) -> Result<()> {
        match self.rules.stat_override {
            None => self.set_marker(Object::Open(file), OWNER, stat.to_string().as_bytes()),
            Some(kind) => self.override_stat(file, kind, stat),
        }
    }

    /// The attribute on a layer's root tells later mounts, fuse-overlayfs's too, to read the others.
    pub(super) fn announce_overrides(&self, kind: StatOverride) -> Result<()> {
        let root = Object::Open(self.root());
        if root.xattr_names()?.iter().any(|key| key == kind.key()) {
            return Ok(());
        }
        let mut shown = self.metadata(self.root())?;
        self.markers(root, &mut shown)?;
        self.override_stat(self.root(), kind, &StoredStat::of(&shown))
    }

    fn override_stat(&self, file: &Handle, kind: StatOverride, stat: &StoredStat) -> Result<()> {
        let (object, text) = (Object::Open(file), stat.to_string());
        self.as_owner(&[object], || {
            Ok(object.set_xattr(kind.key().as_ref(), text.as_bytes(), XattrFlags::empty())?)
        })
    }
}

/// A symlink's stand-in holds its target.
fn stage_stand_in(upper: &Upper, target: &OsStr) -> Result<(Staged, Handle)> {
    let shape = Shape { kind: FileKind::File, rdev: Device::default(), target };
    let (staged, file) = upper.work().stage(shape)?;
    if !target.is_empty() {
        if rustix::io::write(&file, target.as_bytes())? < target.len() {
            return Err(Errno::NOSPC.into());
        }
        upper.sync(&file)?;
    }
    Ok((staged, file))
}

fn holds_attributes(kind: FileKind) -> bool {
    matches!(kind, FileKind::File | FileKind::Directory)
}

fn owner_needs(stat: &StoredStat) -> u32 {
    if stat.kind == Some(FileKind::Directory) { 0o700 } else { 0o600 }
}
