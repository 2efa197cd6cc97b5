//! The calls of macOS.
#![expect(missing_docs, reason = "`linux` has them")]

use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{Device, FileKind};

unsafe extern "C" {
    fn sync_volume_np(path: *const c_char, flags: c_int) -> c_int;
}

/// Closes what the caller passed beyond stderr. The process must not have opened anything yet.
pub fn close_inherited_descriptors() {
    let entries = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open: Vec<c_int> = entries.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        // SAFETY: no Rust value owns these descriptors. The listing's own is closed already.
        unsafe { libc::close(fd) };
    }
}

pub fn sync_filesystem(path: &Path) -> io::Result<()> {
    const SYNC_VOLUME_WAIT: c_int = 2;
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string.
    match unsafe { sync_volume_np(path.as_ptr(), SYNC_VOLUME_WAIT) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn short_path(folder: &Path, _open: &std::fs::File) -> PathBuf {
    folder.into()
}

pub fn peer_uid(stream: &UnixStream) -> io::Result<u32> {
    Ok(nix::unistd::getpeereid(stream)?.0.as_raw())
}

/// Only root overrides modes here, and what it starts is root too.
pub fn hand_on_mode_override() -> std::io::Result<()> {
    Ok(())
}

pub fn forbid_core_dump() -> rustix::io::Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
}

pub fn mount_tmpfs(_folder: &Path, _options: &CStr) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn change_tmpfs(_folder: &Path, _options: &str) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn make_node(_: &Path, _: FileKind, _: Device) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
