//! Making a mount that another process will serve.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use plyfs_overlay::Config;
use rustix::mount::{MountFlags, mount};
use rustix::process::{getegid, geteuid};

/// Mounts with the flags of `config`, but never with devices, and returns the connection for
/// [`Mount::on_connection`](crate::Mount::on_connection). The process must have the right to mount.
pub fn connect(config: &Config, mountpoint: &Path) -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let mut options = format!(
        "fd={},rootmode=40000,user_id={},group_id={},default_permissions",
        device.as_raw_fd(),
        geteuid().as_raw(),
        getegid().as_raw()
    );
    // With it, the kernel would keep out a server outside the user namespace.
    if has_other_ids()? {
        options += ",allow_other";
    }
    let labels = config.selinux_labels.iter();
    options.extend(labels.map(|(name, label)| format!(",{name}=\"{label}\"")));
    let given = config.flags;
    let mut flags = MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, given.read_only || config.upper.is_none());
    flags.set(MountFlags::NOSUID, given.suid == Some(false));
    flags.set(MountFlags::NOEXEC, given.no_exec);
    flags.set(MountFlags::NOATIME, given.no_atime);
    flags.set(MountFlags::SYNCHRONOUS, given.sync);
    flags.set(MountFlags::DIRSYNC, given.dir_sync);
    let source = config.source.as_deref().unwrap_or("plyfs");
    mount(source, mountpoint, "fuse.plyfs", flags, &*CString::new(options)?)?;
    Ok(device.into())
}

/// Whether the processes of this user namespace can have more than one user or group.
fn has_other_ids() -> io::Result<bool> {
    let is_single = |map| {
        let map = std::fs::read_to_string(format!("/proc/self/{map}"))?;
        io::Result::Ok(map.split_whitespace().skip(2).eq(["1"]))
    };
    Ok(!(is_single("uid_map")? && is_single("gid_map")?))
}
