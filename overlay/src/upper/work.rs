//! The work folder, where files are made ready before one rename shows them.
//!
//! It is the kernel's `WORKDIR/work`, and never more than two levels deep, so that either
//! implementation can clear what the other left.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use plyfs_layer_index::host::{Access, Handle, Object};
use plyfs_layer_index::{Device, FileKind, Result};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::At;
use super::owner_access::OwnerAccess;
use crate::sys;

/// Starts the name of a copy that is being linked under several names. See `prepare`.
pub(super) const LINKING: &str = "#linking";

/// What a new file is, beyond its attributes.
#[derive(Clone, Copy)]
pub(crate) struct Shape<'a> {
    pub(crate) kind: FileKind,
    pub(crate) rdev: Device,
    pub(crate) target: &'a OsStr,
}

impl Shape<'_> {
    pub(crate) fn plain(kind: FileKind) -> Self {
        Self { kind, rdev: Device::default(), target: OsStr::new("") }
    }
}

pub(crate) struct Work {
    dir: Handle,
    access: Arc<OwnerAccess>,
    next: AtomicU64,
    /// All whiteouts are links to this one, so deleting needs no free inode.
    whiteout: Mutex<Option<OsString>>,
}

/// A name in the work folder. What it holds is deleted on drop.
pub(crate) struct Staged {
    work: Arc<Work>,
    name: OsString,
}

/// Creates a file of any type and opens it, a regular one for writing.
pub(crate) fn make((dir, name): At<'_>, shape: Shape<'_>, permissions: u32) -> Result<Handle> {
    let mode = Mode::from_raw_mode(permissions as _);
    match shape.kind {
        FileKind::File => {
            let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
            return Ok(Handle::new(fs::openat(dir, name, flags, mode)?, Access::Write));
        }
        FileKind::Directory => {
            fs::mkdirat(dir, name, mode)?;
            return Ok(dir.open_dir(name)?);
        }
        FileKind::Symlink => fs::symlinkat(shape.target, dir, name)?,
        kind => sys::make_special((dir, name), kind, permissions, shape.rdev)?,
    }
    Ok(dir.open(name, Access::Inspect)?)
}

pub(super) fn names_in(dir: &Handle) -> Result<Vec<OsString>> {
    let mut names = Vec::new();
    dir.list(|name| names.push(name.into()))?;
    Ok(names)
}

impl Work {
    pub(super) fn new(dir: Handle, access: Arc<OwnerAccess>) -> Arc<Self> {
        let (next, whiteout) = Default::default();
        Arc::new(Self { dir, access, next, whiteout })
    }

    pub(crate) fn dir(&self) -> &Handle {
        &self.dir
    }

    fn free_name(&self, prefix: &str) -> OsString {
        format!("{prefix}{:x}", self.next.fetch_add(1, Relaxed)).into()
    }

    pub(super) fn reserve(self: &Arc<Self>) -> Staged {
        Staged { work: self.clone(), name: self.free_name("#") }
    }

    /// A new file that only the server may use.
    pub(crate) fn stage(self: &Arc<Self>, shape: Shape<'_>) -> Result<(Staged, Handle)> {
        let staged = self.reserve();
        let permissions = if shape.kind == FileKind::Directory { 0o700 } else { 0o600 };
        let handle = make(staged.at(), shape, permissions)?;
        Ok((staged, handle))
    }

    pub(crate) fn stage_link(self: &Arc<Self>, file: &Handle) -> Result<Staged> {
        let staged = self.reserve();
        sys::link(file, staged.at())?;
        Ok(staged)
    }

    pub(crate) fn stage_whiteout(self: &Arc<Self>) -> Result<Staged> {
        let staged = self.reserve();
        self.link_whiteout(staged.at())?;
        Ok(staged)
    }

    pub(super) fn link_whiteout(&self, (dir, name): At<'_>) -> Result<()> {
        let mut shared = self.whiteout.lock();
        if let Some(current) = &*shared {
            match fs::linkat(&self.dir, current, dir, name, AtFlags::empty()) {
                Err(Errno::MLINK) => fs::unlinkat(&self.dir, current, AtFlags::empty())?,
                linked => return Ok(linked?),
            }
        }
        let fresh = self.free_name("#");
        *shared = None;
        sys::make_special((&self.dir, &fresh), FileKind::CharDevice, 0, Device::default())?;
        Ok(fs::linkat(&self.dir, &*shared.insert(fresh), dir, name, AtFlags::empty())?)
    }

    /// Deletes `name` with all that it holds.
    pub(super) fn discard(&self, name: &OsStr) -> Result<()> {
        let mut doomed = vec![name.to_owned()];
        while let Some(name) = doomed.pop() {
            if self.unlink_unless_dir(&self.dir, &name)? {
                continue;
            }
            sys::set_permissions(&self.dir.open_dir(&name)?, 0o700)?;
            let dir = self.dir.open_dir(&name)?;
            for child in names_in(&dir)? {
                // Moved to the top rather than entered, which needs no stack of descriptors.
                if !self.unlink_unless_dir(&dir, &child)? {
                    let moved = self.free_name("#nested");
                    self.access.run(&[Object::At(&dir, &child)], || {
                        Ok(fs::renameat(&dir, &child, &self.dir, &moved)?)
                    })?;
                    doomed.push(moved);
                }
            }
            fs::unlinkat(&self.dir, &name, AtFlags::REMOVEDIR)?;
        }
        Ok(())
    }

    /// Returns whether `name` is gone.
    fn unlink_unless_dir(&self, dir: &Handle, name: &OsStr) -> Result<bool> {
        match fs::unlinkat(dir, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(true),
            Err(Errno::ISDIR) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    fn discard_or_report(&self, name: &OsStr) {
        // Tried twice, because a name that stays here counts as a link of its file.
        if let Err(error) = self.discard(name).or_else(|_| self.discard(name)) {
            tracing::warn!(
                "cannot delete {name:?} from the work folder, the next mount will: {error}"
            );
        }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        if let Some(whiteout) = self.whiteout.get_mut().take() {
            self.discard_or_report(&whiteout);
        }
    }
}

impl Staged {
    pub(crate) fn at(&self) -> At<'_> {
        (&self.work.dir, &self.name)
    }

    pub(crate) fn inspect(&self) -> Result<Handle> {
        Ok(self.work.dir.open(&self.name, Access::Inspect)?)
    }

    /// Gives up deleting it: it was renamed away, or the next mount needs it.
    pub(crate) fn left(mut self) {
        self.name.clear();
    }

    /// From here until it is deleted, a crash undoes every link made to this file.
    pub(crate) fn begin_linking(&mut self) -> Result<()> {
        self.rename(self.work.free_name(LINKING))
    }

    pub(super) fn rename(&mut self, name: OsString) -> Result<()> {
        fs::renameat(&self.work.dir, &self.name, &self.work.dir, &name)?;
        self.name = name;
        Ok(())
    }

    /// Deletes it now, for a caller that must know that it worked.
    pub(crate) fn delete(&mut self) -> Result<()> {
        self.work.discard(&self.name)?;
        self.name.clear();
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !self.name.is_empty() {
            self.work.discard_or_report(&self.name);
        }
    }
}
