//! The paths in `workdir` that the kernel uses too.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

pub(crate) const WORK: &str = "work";
pub(crate) const INCOMPATIBLE: &str = "incompat";
pub(crate) const VOLATILE: &str = "volatile";

/// The folder in `workdir` that files are made ready in. Each mount makes it anew.
pub(crate) fn staging_folder(workdir: &Path) -> PathBuf {
    workdir.join(WORK)
}

/// The folder in `workdir` by which a mount says that it used `feature`.
pub(crate) fn feature_marker(workdir: &Path, feature: &OsStr) -> PathBuf {
    staging_folder(workdir).join(INCOMPATIBLE).join(feature)
}

pub(crate) fn volatile_marker(workdir: &Path) -> PathBuf {
    feature_marker(workdir, VOLATILE.as_ref())
}
