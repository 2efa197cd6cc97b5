//! Writing an upper layer's files to the disk, and nothing else of its filesystem.

use std::io;
use std::path::Path;

use plyfs_host::{Access, Handle, PORTABLE};
use plyfs_layer_index::{FileKind, Result};

use super::Upper;
use super::walk::Walk;
use crate::sys;
use crate::work::OwnerAccess;

/// Writes the files of the upper layer at `upper` to the disk, and nothing else of its filesystem.
pub fn sync_tree(upper: &Path) -> io::Result<()> {
    Ok(sync_below(&OwnerAccess::default(), &Handle::open_root(upper)?)?)
}

impl Upper {
    /// Gets a staged copy to the disk before its name. macOS can do that without waiting for either.
    pub(crate) fn sync_staged(&self, file: &Handle) -> Result<()> {
        match PORTABLE && self.is_durable() {
            true => Ok(sys::order_data(&self.reopen(file, Access::Read)?)?),
            false => self.sync(file),
        }
    }

    pub(crate) fn sync_all(&self) -> Result<()> {
        sync_below(&self.access, &self.root)
    }
}

fn sync_below(access: &OwnerAccess, root: &Handle) -> Result<()> {
    let walk = Walk { access: Some(access), verb: "sync" };
    let sync = |file: &Handle| Ok(walk.within(file, || file.reopen(Access::Read))?.sync(false)?);
    walk.run(root, |(dir, name), _, real| match real.kind {
        FileKind::File | FileKind::Directory => {
            sync(&walk.within(dir, || dir.open(name, Access::Inspect))?)
        }
        _ => Ok(()),
    })?;
    sync(root)
}
