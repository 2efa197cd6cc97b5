//! The calls of macOS.

use std::ffi::{CString, c_char, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use nix::libc;
use rustix::io::Errno;

/// `OPEN_MAX`: setrlimit(2) may refuse more, though the hard limit is infinite.
pub(crate) const MOST_DESCRIPTORS: Option<u64> = Some(10240);
pub(crate) const WHO_USES: &str = "lsof";

unsafe extern "C" {
    fn sync_volume_np(path: *const c_char, flags: c_int) -> c_int;
}

fn on_path(path: &Path, call: impl FnOnce(*const c_char) -> c_int) -> rustix::io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|_| Errno::INVAL)?;
    match call(path.as_ptr()) {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

/// Closes what the caller passed beyond stderr. The process must not have opened anything yet.
pub(crate) fn close_inherited_descriptors() {
    let entries = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open: Vec<c_int> = entries.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        // SAFETY: no Rust value owns these descriptors. The listing's own is closed already.
        unsafe { libc::close(fd) };
    }
}

pub(crate) fn flush_mount(mountpoint: &Path) -> io::Result<()> {
    const SYNC_VOLUME_WAIT: c_int = 2;
    // SAFETY: the path is a C string.
    Ok(on_path(mountpoint, |path| unsafe { sync_volume_np(path, SYNC_VOLUME_WAIT) })?)
}

pub(crate) fn peer_uid(stream: &UnixStream) -> io::Result<u32> {
    Ok(nix::unistd::getpeereid(stream)?.0.as_raw())
}

/// Fails with the way out if nothing can be mounted through fuser's backend.
pub(crate) fn probe_fuse() -> Result<()> {
    // macOS 26 is Darwin 25, and no later macOS can have a number that low.
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if release.split('.').next().and_then(|major| major.parse::<u32>().ok()) <= Some(25) {
        bail!("mounting needs macOS 27 or later; update, or use `plyfs vm-disk` with a Linux VM");
    }
    ensure!(
        cfg!(feature = "nfs") || Path::new("/Library/Filesystems/macfuse.fs").exists(),
        "this build needs macFUSE 5.5 or later; install it, or build with the default features"
    );
    Ok(())
}

/// Only root overrides modes here, and what it starts is root too.
pub(crate) fn hand_on_mode_override() -> std::io::Result<()> {
    Ok(())
}
