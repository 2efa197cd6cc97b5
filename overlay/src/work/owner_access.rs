//! Working on one's own files whatever their mode.
//!
//! A plain user's server has no privilege, yet it must write a file that was opened before it was
//! made read-only, and put a copy into a read-only directory. The client has checked the caller's
//! rights, so the server grants itself access for the one refused step and takes it back.
//! A note in the work folder lets the next mount take it back after a crash.

use std::ffi::OsString;

use parking_lot::RwLock;
use plyfs_host::{Access, Handle, Object};
use plyfs_layer_index::{FileKind, Result};
use rustix::io::Errno;

use super::note_name;
use super::stage::{Shape, make};

/// Starts `#mode:INO:MODE`, the note of a file's true mode.
pub(crate) const LIFTED: &str = "#mode";

#[derive(Default)]
pub(crate) struct OwnerAccess {
    /// Exclusive while some mode is not the true one.
    granting: RwLock<()>,
    /// The work folder.
    notes: Option<Handle>,
}

struct Grant {
    file: Handle,
    true_mode: u32,
    note: Option<OsString>,
}

/// `permissions` with all that the owner may need.
pub(crate) fn lift(kind: FileKind, permissions: u32) -> u32 {
    match kind {
        FileKind::Directory => permissions | 0o700,
        FileKind::File => permissions | 0o600,
        _ => permissions,
    }
}

impl OwnerAccess {
    pub(crate) fn noting_in(work: Handle) -> Self {
        Self { granting: RwLock::default(), notes: Some(work) }
    }

    /// For reading or changing a mode.
    pub(crate) fn with_true_modes<T>(&self, step: impl FnOnce() -> T) -> T {
        let _guard = self.granting.read();
        step()
    }

    pub(crate) fn run<T>(
        &self,
        objects: &[Object<'_>],
        mut step: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        match step() {
            Err(error) if error.is(Errno::ACCESS) => {}
            outcome => return outcome,
        }
        let _guard = self.granting.write();
        let mut granted = Vec::new();
        let mut grant = |file| self.grant(file, &mut granted);
        let prepared = objects.iter().try_for_each(|object| match *object {
            Object::Open(file) => grant(file.reopen(Access::Inspect)?),
            Object::At(dir, name) => {
                grant(dir.reopen(Access::Inspect)?)?;
                match dir.open(name, Access::Inspect) {
                    Err(Errno::NOENT) => Ok(()),
                    opened => grant(opened?),
                }
            }
        });
        let outcome = prepared.and_then(|()| step());
        // The caller must learn what became of the step, so a failure here goes to the log.
        for grant in &granted {
            if let Err(error) = self.take_back(grant).or_else(|_| self.take_back(grant)) {
                let mode = grant.true_mode;
                tracing::error!(
                    "cannot restore a file's mode {mode:o}, the next mount will: {error}"
                );
            }
        }
        outcome
    }

    fn grant(&self, file: Handle, granted: &mut Vec<Grant>) -> Result<()> {
        let metadata = file.metadata()?;
        let true_mode = metadata.permissions;
        let lifted = lift(metadata.kind, true_mode);
        if lifted == true_mode || metadata.uid != rustix::process::geteuid().as_raw() {
            return Ok(());
        }
        let note = self.note(note_name(LIFTED, &[metadata.ino, true_mode.into()]))?;
        let outcome = file.set_permissions(lifted);
        granted.push(Grant { file, true_mode, note });
        Ok(outcome?)
    }

    fn note(&self, name: OsString) -> Result<Option<OsString>> {
        let Some(notes) = &self.notes else { return Ok(None) };
        match make((notes, &name), Shape::plain(FileKind::File), 0o600) {
            // A full upper must stay readable, and let files be deleted.
            Err(error) if error.is(Errno::NOSPC) || error.is(Errno::DQUOT) => Ok(None),
            Err(error) if !error.is(Errno::EXIST) => Err(error),
            _ => Ok(Some(name)),
        }
    }

    fn take_back(&self, grant: &Grant) -> Result<()> {
        grant.file.set_permissions(grant.true_mode)?;
        if let (Some(notes), Some(note)) = (&self.notes, &grant.note) {
            notes.unlink(note)?;
        }
        Ok(())
    }
}
