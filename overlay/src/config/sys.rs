//! What checking a configuration asks of the operating system.

use std::io;
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, FileType, StatxFlags};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

/// The fixed inode number of the initial user namespace.
const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

/// Whether this thread has `CAP_SYS_ADMIN` in the initial user namespace, as `trusted.*`
/// attributes require.
pub fn is_real_root() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
        // A kernel without user namespaces has no such file.
        && fs::stat("/proc/self/ns/user").map_or(true, |ns| ns.st_ino == INITIAL_USER_NAMESPACE)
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
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    let (device, inode, mount, mode) = match fs::statx(CWD, path, AtFlags::empty(), wanted) {
        Ok(found) => (
            fs::makedev(found.stx_dev_major, found.stx_dev_minor),
            found.stx_ino,
            (found.stx_mask & StatxFlags::MNT_ID.bits() != 0).then_some(found.stx_mnt_id),
            found.stx_mode.into(),
        ),
        Err(Errno::NOSYS) => {
            let found = fs::stat(path)?;
            (found.st_dev, found.st_ino, None, found.st_mode)
        }
        Err(errno) => return Err(errno.into()),
    };
    Ok(Location {
        device,
        inode,
        mount: mount.unwrap_or(device),
        is_dir: FileType::from_raw_mode(mode).is_dir(),
    })
}
