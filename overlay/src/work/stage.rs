//! Staging a file in the work folder, and deleting what is left there.
//!
//! That folder is the kernel's `WORKDIR/work`, and never more than two levels deep, so that either
//! implementation can clear what the other left.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use plyfs_host::{Access, At, Handle, Object, PORTABLE, Rename};
use plyfs_layer_index::markers::WHITEOUT;
use plyfs_layer_index::{Device, FileKind, Namespace, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::owner_access::OwnerAccess;
use crate::sys::random;

/// Starts the name of a copy that is being linked under several names. See `prepare`.
pub(crate) const LINKING: &str = "#linking";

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
    namespace: Namespace,
}

/// A name in the work folder. What it holds is deleted on drop.
pub(crate) struct Staged {
    work: Arc<Work>,
    name: OsString,
}

/// Creates a file of any type and opens it, a regular one for writing.
pub(crate) fn make((dir, name): At<'_>, shape: Shape<'_>, permissions: u32) -> Result<Handle> {
    Ok(dir.make(name, shape.kind, permissions, shape.rdev, shape.target)?)
}

/// A 0:0 device or, where that cannot be made, an empty file with a marker. Overlayfs refuses the
/// device, and macOS lets no plain user make one.
pub(crate) fn make_whiteout(at: At<'_>, namespace: Namespace) -> Result<()> {
    if !PORTABLE {
        match make(at, Shape::plain(FileKind::CharDevice), 0) {
            Err(error) if error.is(Errno::PERM) => {}
            made => return made.map(drop),
        }
    }
    let file = make(at, Shape::plain(FileKind::File), 0o644)?;
    Ok(Object::Open(&file).set_xattr(&namespace.key(WHITEOUT), b"y", XattrFlags::empty())?)
}

impl Work {
    pub(crate) fn new(dir: Handle, access: Arc<OwnerAccess>, namespace: Namespace) -> Arc<Self> {
        let (next, whiteout) = Default::default();
        Arc::new(Self { dir, access, next, whiteout, namespace })
    }

    pub(crate) fn dir(&self) -> &Handle {
        &self.dir
    }

    fn free_name(&self, prefix: &str) -> OsString {
        format!("{prefix}{:x}", self.number()).into()
    }

    /// One that this mount has not used.
    pub(crate) fn number(&self) -> u64 {
        self.next.fetch_add(1, Relaxed)
    }

    /// Goes on with numbers that no earlier mount has used.
    pub(crate) fn skip_numbers(&self) {
        self.next.store(random() >> 8, Relaxed);
    }

    pub(crate) fn reserve(self: &Arc<Self>) -> Staged {
        Staged { work: self.clone(), name: self.free_name("#") }
    }

    /// A new file that only the server may use.
    pub(crate) fn stage(self: &Arc<Self>, shape: Shape<'_>) -> Result<(Staged, Handle)> {
        let staged = self.reserve();
        let permissions = if shape.kind == FileKind::Directory { 0o700 } else { 0o600 };
        let handle = make(staged.at(), shape, permissions)?;
        Ok((staged, handle))
    }

    /// A file as from [`stage`](Self::stage), which shares the blocks of `from`.
    pub(crate) fn stage_clone(self: &Arc<Self>, from: &Handle) -> Result<(Staged, Handle)> {
        let staged = self.reserve();
        from.clone_to(staged.at())?;
        let clone = staged.inspect()?;
        clone.set_permissions(0o600)?;
        let clone = clone.reopen(Access::Write)?;
        // The lower file's markers would mean something else up here.
        for key in Object::Open(&clone).xattr_names()? {
            Object::Open(&clone).remove_xattr(&key)?;
        }
        Ok((staged, clone))
    }

    pub(crate) fn stage_link(self: &Arc<Self>, file: &Handle) -> Result<Staged> {
        let staged = self.reserve();
        file.link(staged.at())?;
        Ok(staged)
    }

    pub(crate) fn stage_whiteout(self: &Arc<Self>) -> Result<Staged> {
        let staged = self.reserve();
        self.link_whiteout(staged.at())?;
        Ok(staged)
    }

    /// Makes later whiteouts links to a new file, whose age then says nothing of earlier ones.
    pub(crate) fn renew_whiteout(&self) {
        if let Some(name) = self.whiteout.lock().take() {
            self.discard_or_report(&name);
        }
    }

    pub(crate) fn link_whiteout(&self, at: At<'_>) -> Result<()> {
        let mut shared = self.whiteout.lock();
        if let Some(name) = &*shared {
            match self.dir.link_entry(name, at) {
                Err(Errno::MLINK) => self.dir.unlink(name)?,
                linked => return Ok(linked?),
            }
        }
        *shared = None;
        let name = self.free_name("#");
        let made = make_whiteout((&self.dir, &name), self.namespace);
        made.inspect_err(|_| self.discard_or_report(&name))?;
        Ok(self.dir.link_entry(shared.insert(name), at)?)
    }

    /// Deletes `name` with all that it holds.
    pub(crate) fn discard(&self, name: &OsStr) -> Result<()> {
        let mut doomed = vec![name.to_owned()];
        while let Some(name) = doomed.pop() {
            if self.unlink_unless_dir(&self.dir, &name)? {
                continue;
            }
            self.dir.open_dir(&name)?.set_permissions(0o700)?;
            let dir = self.dir.open_dir(&name)?;
            for child in dir.names()? {
                // Moved to the top rather than entered, which needs no stack of descriptors.
                if !self.unlink_unless_dir(&dir, &child)? {
                    let moved = self.free_name("#nested");
                    self.access.run(&[Object::At(&dir, &child)], || {
                        Ok(dir.rename(&child, (&self.dir, &moved), Rename::Replace)?)
                    })?;
                    doomed.push(moved);
                }
            }
            self.dir.remove_dir(&name)?;
        }
        Ok(())
    }

    /// Returns whether `name` is gone.
    fn unlink_unless_dir(&self, dir: &Handle, name: &OsStr) -> Result<bool> {
        match dir.unlink(name) {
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
        if let Some(name) = self.whiteout.get_mut().take() {
            self.discard_or_report(&name);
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

    pub(crate) fn rename(&mut self, name: OsString) -> Result<()> {
        self.work.dir.rename(&self.name, (&self.work.dir, &name), Rename::Replace)?;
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
