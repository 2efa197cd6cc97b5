//! In place of `namespace` on macOS, which has none.

use std::ffi::CStr;
use std::io::{self, ErrorKind::Unsupported};
use std::path::Path;

use anyhow::{Result, bail};

pub(crate) fn enter(_as_root: bool) -> Result<()> {
    bail!("mount namespaces need Linux")
}

pub(super) fn change_root(_: &CStr) -> io::Result<()> {
    Err(Unsupported.into())
}

pub(super) fn give_up_chown() -> io::Result<()> {
    Err(Unsupported.into())
}

pub(super) fn share_kernel_folders(_root: &Path) -> Result<()> {
    enter(false)
}
