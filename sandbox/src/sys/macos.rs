//! The calls of macOS.

use std::ffi::CStr;
use std::io;
use std::path::Path;

use rustix::process::{Resource, Rlimit, setrlimit};

pub(crate) fn forbid_core_dump() -> rustix::io::Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
}

pub(crate) fn mount_tmpfs(_folder: &Path, _options: &CStr) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn change_tmpfs(_folder: &Path, _options: &str) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn make_whiteout(_path: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
