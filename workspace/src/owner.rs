//! Getting at one's own files where their modes or owners are in the way.

use std::io;

use anyhow::Result;
use plyfs_host::terminal;
use plyfs_sandbox::Identity;

/// Moves this process, which has no threads yet, to where it can mount unseen.
pub fn enter_namespace(identity: Identity) -> Result<()> {
    plyfs_sandbox::enter_namespace(identity)?.into_iter().for_each(terminal::note);
    Ok(())
}

/// In a namespace of their own, a user may override the modes of their own files.
pub fn as_owner<T>(work: impl Fn() -> Result<T>) -> Result<T> {
    work().or_else(|error| {
        match is_denied(&error)
            && !plyfs_overlay::PORTABLE
            && enter_namespace(Identity::Same).is_ok()
        {
            true => work(),
            false => Err(error),
        }
    })
}

/// Whether a file's mode was in the way.
pub fn is_denied(error: &anyhow::Error) -> bool {
    error.downcast_ref::<plyfs_overlay::Error>().is_some_and(|it| it.is(rustix::io::Errno::ACCESS))
        || error
            .downcast_ref::<io::Error>()
            .is_some_and(|it| it.kind() == io::ErrorKind::PermissionDenied)
}
