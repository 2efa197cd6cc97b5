//! Only kernel overlayfs needs unpacked trees, so elsewhere these calls fail.

use std::fs::File;
use std::io;
use std::path::Path;

use plyfs_layer_index::Metadata;

#[cfg(target_os = "linux")]
pub(super) fn sync_filesystem(any: &File) -> io::Result<()> {
    Ok(rustix::fs::syncfs(any)?)
}

#[cfg(target_os = "linux")]
pub(super) fn make_special(path: &Path, metadata: &Metadata) -> io::Result<()> {
    use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
    let device = makedev(metadata.rdev.major, metadata.rdev.minor);
    let kind = FileType::from_raw_mode(metadata.kind.mode_bits());
    Ok(mknodat(CWD, path, kind, Mode::RUSR, device)?)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn sync_filesystem(_: &File) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
pub(super) fn make_special(_: &Path, _: &Metadata) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
