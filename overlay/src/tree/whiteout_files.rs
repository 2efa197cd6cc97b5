//! `.wh.` files in the upper layer, under `oci_whiteouts=on`. They are honoured but never written.

use std::ffi::OsStr;

use plyfs_layer_index::oci_markers::{is_marker, whiteout_of};
use plyfs_layer_index::{Error, FileKind, Result};
use rustix::io::Errno;

use super::Tree;
use super::locking::Dir;
use super::lookup::check_name;

impl Tree {
    pub(crate) fn is_marker_file(&self, name: &OsStr) -> bool {
        self.index.rules().oci_whiteouts && is_marker(name)
    }

    pub(crate) fn check_new_name(&self, name: &OsStr) -> Result<()> {
        match self.is_marker_file(name) {
            true => Err(Error::because(
                Errno::INVAL,
                format!("{name:?} would mark a deletion; such names need oci_whiteouts=off"),
            )),
            false => check_name(name),
        }
    }

    pub(super) fn has_whiteout_file(&self, dir: &Dir<'_>, name: &OsStr) -> Result<bool> {
        match dir.upper.as_ref().filter(|_| self.index.rules().oci_whiteouts) {
            Some(handle) => Ok(self.upper()?.metadata_of(handle, &whiteout_of(name))?.is_some()),
            None => Ok(false),
        }
    }

    /// Before `name` is used again: other programs would hide a file that has a `.wh.` beside it.
    pub(crate) fn replace_whiteout_file(&self, dir: &Dir<'_>, name: &OsStr) -> Result<()> {
        if !self.has_whiteout_file(dir, name)? {
            return Ok(());
        }
        let (upper, handle) = (self.upper()?, dir.writable()?);
        if upper.metadata_of(handle, name)?.is_none() {
            upper.expect_whiteout(handle)?;
            upper.add_whiteout((handle, name))?;
            upper.remove((handle, &whiteout_of(name)), FileKind::File)?;
        }
        Ok(())
    }
}
