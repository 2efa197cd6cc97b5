//! Taking an upper layer into use: locking it, trying its filesystem, and undoing what a crash left.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use plyfs_host::{Access, Handle, Object, PORTABLE, Rename};
use plyfs_layer_index::markers::OPAQUE;
use plyfs_layer_index::{Error, FileKind, Result};
use rustix::fs::{self, FlockOperation};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::Upper;
use super::arrivals::Arrivals;
use super::error::OpenError;
use crate::options::{Config, INCOMPATIBLE, VOLATILE, WORK, feature_marker, rules_for};
use crate::posix::acl;
use crate::work::{LINKING, OwnerAccess, Shape, Work, make};

/// A server lets go of its layers a moment after `umount` has returned.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

impl Upper {
    pub(crate) fn prepare(
        path: &Path,
        work_path: &Path,
        config: &Config,
    ) -> std::result::Result<Self, OpenError> {
        let (root, rules) = (Arc::new(open_locked(path)?), rules_for(config));
        let work_parent = open_locked(work_path)?;
        let unusable = |error| OpenError::Unusable { path: work_path.into(), error };
        let work = open_work(&work_parent).map_err(unusable)?;
        let notes = work.reopen(Access::Inspect).map_err(|errno| unusable(errno.into()))?;
        let access = Arc::new(OwnerAccess::noting_in(notes));
        let work = Work::new(work, access.clone(), rules.namespace);
        let mut upper = Self {
            root,
            work,
            work_parent,
            access,
            rules,
            identity: (geteuid().as_raw(), getegid().as_raw()),
            arrivals: Arrivals::default(),
            durable: !config.volatile && !config.no_sync,
            has_whiteout_files: false,
            has_plain_renames: false,
        };
        if let Some(feature) = upper.incompatible_feature().map_err(unusable)? {
            let marker = feature_marker(work_path, &feature);
            return Err(match feature == VOLATILE {
                true => OpenError::Volatile { upper: path.into(), marker },
                false => OpenError::Incompatible { marker },
            });
        }
        upper.has_plain_renames = upper.lacks_rename_flags();
        upper.recover().map_err(unusable)?;
        upper.try_filesystem(path)?;
        Ok(upper)
    }

    /// Leaves the kernel's mark, which stays until someone vouches for the upper by deleting it.
    pub(crate) fn mark_volatile(&self) -> Result<()> {
        let shape = Shape::plain;
        let features =
            make((self.work.dir(), INCOMPATIBLE.as_ref()), shape(FileKind::Directory), 0o700)?;
        let volatile = make((&features, VOLATILE.as_ref()), shape(FileKind::Directory), 0o700)?;
        make((&volatile, "dirty".as_ref()), shape(FileKind::File), 0o600).map(drop)
    }

    fn incompatible_feature(&self) -> Result<Option<std::ffi::OsString>> {
        match self.work.dir().open_dir(INCOMPATIBLE.as_ref()) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            opened => Ok(self.list(&opened?)?.pop()),
        }
    }

    /// Any other failure is left for [`try_filesystem`](Self::try_filesystem) to meet and explain.
    fn lacks_rename_flags(&self) -> bool {
        let (work, [old, new]) = (self.work.dir(), ["#old", "#new"].map(OsStr::new));
        let renamed = make((work, old), Shape::plain(FileKind::Directory), 0o700)
            .map(|_| ())
            .or_else(|error| if error.is(Errno::EXIST) { Ok(()) } else { Err(error) })
            .and_then(|()| self.work.discard(new))
            .and_then(|()| Ok(work.rename(old, (work, new), Rename::NoReplace)?));
        // Recovery clears both names.
        renamed.is_err_and(|error| error.is(Errno::INVAL) || error.is(Errno::NOTSUP))
    }

    fn recover(&self) -> Result<()> {
        let names = self.list(self.work.dir())?;
        // Undoing may stage files, beside those that the crash left.
        if names.iter().any(|name| name.as_bytes().contains(&b':')) {
            self.work.skip_numbers();
        }
        self.undo_noted(&names)?;
        for name in names {
            if name.as_bytes().starts_with(LINKING.as_bytes()) {
                self.undo_links(&name)?;
            }
            self.work.discard(&name)?;
        }
        Ok(())
    }

    /// A copy that did not get all of its names loses those it got, and the lower file shows again.
    fn undo_links(&self, name: &OsStr) -> Result<()> {
        let Some(copy) = self.work.dir().metadata_of(name)?.filter(|copy| copy.is_hard_linked())
        else {
            return Ok(());
        };
        self.walk("recover", |(dir, name), _, found| {
            if (found.filesystem, found.ino) == (copy.filesystem, copy.ino) {
                self.keeping_times(dir, || self.remove((dir, name), found.kind))?;
                self.sync(dir)?;
            }
            Ok(())
        })
    }

    fn try_filesystem(&mut self, path: &Path) -> std::result::Result<(), OpenError> {
        let needs = |feature, outcome: Result<()>| match outcome {
            // A full upper is mounted, so that files can be deleted from it.
            Err(error) if !error.is(Errno::NOSPC) && !error.is(Errno::DQUOT) => {
                Err(OpenError::Unsupported { path: path.into(), feature, error })
            }
            _ => Ok(()),
        };
        let work = Object::Open(self.work.dir());
        let marked =
            self.set_marker(work, OPAQUE, b"0").and_then(|()| self.remove_marker(work, OPAQUE));
        needs("extended attributes (xattrs)", marked)?;
        needs("the mark of its format", self.mark_format())?;
        if let Some(kind) = self.rules.stat_override {
            needs(kind.key(), self.announce_overrides(kind))?;
        }
        let moved = self.work.stage_whiteout().and_then(|whiteout| {
            self.has_whiteout_files =
                !PORTABLE && whiteout.inspect()?.metadata()?.kind == FileKind::File;
            // Not the whiteout, since an exchange between two links to it would always succeed.
            let (file, _) = self.work.stage(Shape::plain(FileKind::File))?;
            self.rename_leaving_whiteout(file.at(), self.work.reserve().at())
        });
        needs("whiteouts", moved)
    }
}

fn open_locked(path: &Path) -> std::result::Result<Handle, OpenError> {
    let unusable =
        |errno: Errno| OpenError::Unusable { path: path.into(), error: Error::from(errno) };
    let dir = Handle::open_root(path).map_err(unusable)?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match fs::flock(&dir, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => return Ok(dir),
            Err(Errno::WOULDBLOCK) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(Errno::WOULDBLOCK) => return Err(OpenError::InUse { path: path.into() }),
            // The folder could be opened for searching only.
            Err(Errno::BADF) => return Err(unusable(Errno::ACCESS)),
            Err(errno) => return Err(unusable(errno)),
        }
    }
}

fn open_work(parent: &Handle) -> Result<Handle> {
    match make((parent, WORK.as_ref()), Shape::plain(FileKind::Directory), 0o700) {
        Err(error) if !error.is(Errno::EXIST) => return Err(error),
        _ => {}
    }
    // The kernel leaves it with no permissions, and staged files must inherit no group or ACL.
    parent.open_dir(WORK.as_ref())?.set_permissions(0o700)?;
    let work = parent.open_dir(WORK.as_ref())?;
    match Object::Open(&work).remove_xattr(acl::DEFAULT.as_ref()) {
        Ok(_) | Err(Errno::NOTSUP) => Ok(work),
        Err(errno) => Err(errno.into()),
    }
}
