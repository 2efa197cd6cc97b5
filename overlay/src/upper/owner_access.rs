//! Working on one's own files whatever their mode.
//!
//! A plain user's server has no privilege, yet it must write a file that was opened before it was
//! made read-only, and put a copy into a read-only directory. The client has checked the caller's
//! rights, so the server grants itself access for the one refused step and takes it back.

use parking_lot::RwLock;
use plyfs_layer_index::host::{Access, Handle, Object};
use plyfs_layer_index::{FileKind, Result};
use rustix::io::Errno;

use crate::sys;

#[derive(Default)]
pub(super) struct OwnerAccess {
    /// Exclusive while some mode is not the true one.
    granting: RwLock<()>,
}

/// Files with the modes to give back.
type Granted = Vec<(Handle, u32)>;

impl OwnerAccess {
    /// For reading or changing a mode.
    pub(super) fn with_true_modes<T>(&self, step: impl FnOnce() -> T) -> T {
        let _guard = self.granting.read();
        step()
    }

    pub(super) fn run<T>(
        &self,
        objects: &[Object<'_>],
        mut step: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        match step() {
            Err(error) if error.is(Errno::ACCESS) => {}
            outcome => return outcome,
        }
        let _guard = self.granting.write();
        let mut granted = Granted::new();
        let prepared = objects.iter().try_for_each(|object| match *object {
            Object::Open(file) => grant(file.reopen(Access::Inspect)?, &mut granted),
            Object::At(dir, name) => {
                grant(dir.reopen(Access::Inspect)?, &mut granted)?;
                match dir.open(name, Access::Inspect) {
                    Err(Errno::NOENT) => Ok(()),
                    opened => grant(opened?, &mut granted),
                }
            }
        });
        let outcome = prepared.and_then(|()| step());
        let restored = granted.iter().map(|(file, mode)| sys::set_permissions(file, *mode));
        let restored: Vec<_> = restored.collect();
        restored.into_iter().collect::<rustix::io::Result<()>>()?;
        outcome
    }
}

fn grant(file: Handle, granted: &mut Granted) -> Result<()> {
    let metadata = file.metadata()?;
    let needed = match metadata.kind {
        FileKind::Directory => 0o700,
        FileKind::File => 0o600,
        _ => 0,
    };
    if metadata.permissions & needed != needed
        && metadata.uid == rustix::process::geteuid().as_raw()
    {
        sys::set_permissions(&file, metadata.permissions | needed)?;
        granted.push((file, metadata.permissions));
    }
    Ok(())
}
