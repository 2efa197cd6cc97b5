//! The upper layer on disk: its single steps. The rules for combining them live with each operation.

mod arrivals;
mod copy_data;
mod error;
mod ownership;
mod plain_rename;
mod portable_format;
mod portable_rename;
mod prepare;
mod resemble;
mod sync;
mod temporary;
mod undo;
mod walk;

use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use plyfs_host::{Access, At, Handle, Object, PORTABLE, Rename};
use plyfs_layer_index::markers::{Markers, OPAQUE};
use plyfs_layer_index::oci_markers::OPAQUE_FILE;
use plyfs_layer_index::{Error, FileKind, Metadata, Result, Rules};
use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use self::arrivals::Arrivals;
pub(crate) use self::copy_data::{copy_data, write_all};
pub use self::error::OpenError;
pub(crate) use self::portable_format::check_layers;
pub use self::resemble::{resemble, stand_for};
pub use self::sync::sync_tree;
pub(crate) use self::temporary::{is_temporary, temporary_name};
pub use self::walk::visit_layer;
use crate::sys;
use crate::work::{OwnerAccess, Staged, Work};

pub(crate) struct Upper {
    root: Arc<Handle>,
    work: Arc<Work>,
    /// The folder that the user gave as `workdir`. Like `root`, it is locked while this is open.
    work_parent: Handle,
    access: Arc<OwnerAccess>,
    rules: Rules,
    /// Who owns the files that the server creates.
    identity: (u32, u32),
    arrivals: Arrivals,
    durable: bool,
    /// Its filesystem holds no whiteout devices. The portable format says so in its own way.
    has_whiteout_files: bool,
    /// Its filesystem takes no flags for a rename.
    has_plain_renames: bool,
}

impl Upper {
    pub(crate) fn root(&self) -> &Arc<Handle> {
        &self.root
    }

    pub(crate) fn work(&self) -> &Arc<Work> {
        &self.work
    }

    pub(crate) fn work_parent(&self) -> &Handle {
        &self.work_parent
    }

    pub(crate) fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    pub(crate) fn identity(&self) -> (u32, u32) {
        self.identity
    }

    pub(crate) fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Whether a file must not be open under a name that it loses. NFS would give it another, and a
    /// portable handle knows its file by name.
    pub(crate) fn needs_names(&self) -> bool {
        PORTABLE || self.has_plain_renames
    }

    pub(crate) fn is_durable(&self) -> bool {
        self.durable
    }

    pub(crate) fn metadata(&self, file: &Handle) -> Result<Metadata> {
        Ok(self.access.with_true_modes(|| file.metadata())?)
    }

    pub(crate) fn metadata_of(&self, dir: &Handle, name: &OsStr) -> Result<Option<Metadata>> {
        match self.access.with_true_modes(|| dir.metadata_of(name)) {
            Err(Errno::ACCESS) => {
                self.as_owner(&[Object::Open(dir)], || Ok(dir.metadata_of(name)?))
            }
            other => Ok(other?),
        }
    }

    /// Runs `step`, overriding the modes of `objects` if they are in its way. See [`OwnerAccess`].
    pub(crate) fn as_owner<T>(
        &self,
        objects: &[Object<'_>],
        step: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        self.access.run(objects, step)
    }

    pub(crate) fn open(
        &self,
        dir: &Handle,
        name: &OsStr,
        kind: FileKind,
        access: Access,
    ) -> Result<Handle> {
        self.as_owner(&[Object::At(dir, name)], || match kind {
            FileKind::Directory => Ok(dir.open_dir(name)?),
            _ => Ok(dir.open(name, access)?),
        })
    }

    pub(crate) fn reopen(&self, file: &Handle, access: Access) -> Result<Handle> {
        self.as_owner(&[Object::Open(file)], || Ok(file.reopen(access)?))
    }

    pub(crate) fn list(&self, dir: &Handle) -> Result<Vec<OsString>> {
        self.as_owner(&[Object::Open(dir)], || Ok(dir.names()?))
    }

    pub(crate) fn markers(&self, object: Object<'_>, real: &mut Metadata) -> Result<Markers> {
        self.as_owner(&[object], || Markers::read(object, real, &self.rules))
    }

    pub(crate) fn marker(&self, object: Object<'_>, marker: &str) -> Result<Option<Vec<u8>>> {
        self.as_owner(&[object], || Ok(object.xattr(&self.rules.namespace.key(marker))?))
    }

    pub(crate) fn set_marker(&self, object: Object<'_>, marker: &str, value: &[u8]) -> Result<()> {
        let key = self.rules.namespace.key(marker);
        self.as_owner(&[object], || Ok(object.set_xattr(&key, value, XattrFlags::empty())?))
    }

    pub(crate) fn remove_marker(&self, object: Object<'_>, marker: &str) -> Result<()> {
        let key = self.rules.namespace.key(marker);
        self.as_owner(&[object], || Ok(object.remove_xattr(&key).map(drop)?))
    }

    pub(crate) fn set_permissions(&self, file: &Handle, permissions: u32) -> Result<()> {
        Ok(self.access.with_true_modes(|| file.set_permissions(permissions))?)
    }

    pub(crate) fn rename(&self, from: At<'_>, to: At<'_>, how: Rename) -> Result<()> {
        if self.has_plain_renames && how != Rename::Replace {
            return self.rename_in_steps(from, to, how);
        }
        let objects = [Object::At(from.0, from.1), Object::At(to.0, to.1)];
        self.as_owner(&objects, || Ok(from.0.rename(from.1, to, how)?))
    }

    /// Moves `from` over whatever `to` holds, and leaves a whiteout in its place.
    pub(crate) fn rename_leaving_whiteout(&self, from: At<'_>, to: At<'_>) -> Result<()> {
        if PORTABLE || self.has_plain_renames {
            return self.exchange_and_white_out(from, to);
        }
        let objects = [Object::At(from.0, from.1), Object::At(to.0, to.1)];
        match self.as_owner(&objects, || Ok(from.0.rename_leaving_whiteout(from.1, to)?)) {
            // Overlayfs lacks that call.
            Err(error) if error.is(Errno::INVAL) => self.exchange_and_white_out(from, to),
            other => other,
        }
    }

    /// Readies `dir` for a whiteout. The kernel heeds one that is a file only in a marked directory
    /// of a layer whose root is marked too.
    pub(crate) fn expect_whiteout(&self, dir: &Handle) -> Result<()> {
        if !self.has_whiteout_files {
            return Ok(());
        }
        for dir in [&self.root, dir].map(Object::Open) {
            if self.marker(dir, OPAQUE)?.is_none() {
                self.set_marker(dir, OPAQUE, b"x")?;
            }
        }
        Ok(())
    }

    /// Whether `dir` is opaque by a `.wh.` file.
    pub(crate) fn has_opaque_file(&self, dir: &Handle) -> Result<bool> {
        Ok(self.rules.oci_whiteouts && self.metadata_of(dir, OPAQUE_FILE.as_ref())?.is_some())
    }

    pub(crate) fn link(&self, file: &Handle, to: At<'_>) -> Result<()> {
        self.as_owner(&[Object::Open(to.0)], || Ok(file.link(to)?))
    }

    pub(crate) fn remove(&self, (dir, name): At<'_>, kind: FileKind) -> Result<()> {
        let remove = if kind == FileKind::Directory { Handle::remove_dir } else { Handle::unlink };
        self.as_owner(&[Object::Open(dir)], || Ok(remove(dir, name)?))
    }

    /// Puts a whiteout under a free name.
    pub(crate) fn add_whiteout(&self, at: At<'_>) -> Result<()> {
        self.as_owner(&[Object::Open(at.0)], || self.work.link_whiteout(at))
    }

    /// Moves `staged` to a free name.
    pub(crate) fn publish(&self, staged: Staged, to: At<'_>) -> Result<()> {
        self.rename(staged.at(), to, Rename::NoReplace)?;
        staged.left();
        Ok(())
    }

    /// Puts `staged` in the place of whatever `to` holds, in one step, and deletes that.
    pub(crate) fn replace(&self, staged: Staged, to: At<'_>) -> Result<()> {
        let is_dir = |(dir, name): At<'_>| -> Result<bool> {
            Ok(self.metadata_of(dir, name)?.is_some_and(|real| real.is_dir()))
        };
        if self.has_plain_renames && !is_dir(staged.at())? && !is_dir(to)? {
            return self.rename(staged.at(), to, Rename::Replace);
        }
        self.rename(staged.at(), to, Rename::Exchange)
    }

    /// Takes a directory that holds only whiteouts out of the layer, in one step, and deletes it.
    pub(crate) fn evict(&self, from: At<'_>) -> Result<()> {
        self.rename(from, self.work.reserve().at(), Rename::NoReplace)
    }

    /// Runs a `step` that programs must not notice in the times of `dir`.
    pub(crate) fn keeping_times<T>(
        &self,
        dir: &Handle,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let before = dir.metadata()?;
        let outcome = step();
        let restored = sys::restore_times(dir, &before);
        let value = outcome?;
        restored?;
        Ok(value)
    }

    /// Waits until `file` is on the disk, unless the overlay is volatile.
    pub(crate) fn sync(&self, file: &Handle) -> Result<()> {
        match file.access() {
            _ if !self.durable => Ok(()),
            Access::Inspect => Ok(self.reopen(file, Access::Read)?.sync(false)?),
            _ => Ok(file.sync(false)?),
        }
    }

    /// Adds to `ENOSPC` what it is that ran out.
    pub(crate) fn explain(&self, error: Error) -> Error {
        if !error.is(Errno::NOSPC) {
            return error;
        }
        match fs::fstatvfs(&*self.root) {
            Ok(space) if space.f_files > 0 && space.f_favail == 0 => {
                error.during("the upper layer's filesystem has run out of inodes")
            }
            _ => error.during("the upper layer's filesystem has run out of bytes"),
        }
    }
}
