//! What checking a configuration asks of the operating system.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Whether this thread has `CAP_SYS_ADMIN` in the initial user namespace, as `trusted.*`
/// attributes require.
#[cfg(all(target_os = "linux", not(feature = "portable")))]
pub fn is_real_root() -> bool {
    use rustix::fs;
    use rustix::thread::{CapabilitySet, capabilities};

    /// The fixed inode number of the initial user namespace.
    const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
        // A kernel without user namespaces has no such file.
        && fs::stat("/proc/self/ns/user").map_or(true, |ns| ns.st_ino == INITIAL_USER_NAMESPACE)
}

/// Never, since macOS has no `trusted.*` attributes.
#[cfg(not(all(target_os = "linux", not(feature = "portable"))))]
pub fn is_real_root() -> bool {
    false
}

pub(super) fn has_selinux() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

/// Where a file is stored, and through which mount it was reached.
#[derive(Clone, Copy, Debug)]
pub(super) struct Location {
    pub device: u64,
    pub inode: u64,
    /// The device stands in for this before Linux 5.8.
    pub mount: u64,
    pub is_dir: bool,
}

pub(super) fn locate(path: &Path) -> io::Result<Location> {
    let found = path.metadata()?;
    Ok(Location {
        device: found.dev(),
        inode: found.ino(),
        mount: mount_id(path)?.unwrap_or(found.dev()),
        is_dir: found.is_dir(),
    })
}

#[cfg(target_os = "linux")]
fn mount_id(path: &Path) -> io::Result<Option<u64>> {
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

    match statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID) {
        Ok(found) if found.stx_mask & StatxFlags::MNT_ID.bits() != 0 => Ok(Some(found.stx_mnt_id)),
        Ok(_) | Err(rustix::io::Errno::NOSYS) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(not(target_os = "linux"))]
fn mount_id(_path: &Path) -> io::Result<Option<u64>> {
    Ok(None)
}
