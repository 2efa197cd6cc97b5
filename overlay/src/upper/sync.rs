//! Writing an upper layer's files to the disk, and nothing else of its filesystem.

use std::io;
use std::path::Path;

use plyfs_host::{Access, Handle};
use plyfs_layer_index::{FileKind, Result};

use super::Upper;
use super::walk::Walk;
use crate::work::OwnerAccess;

/// Writes the files of the upper layer at `upper` to the disk, and nothing else of its filesystem.
pub fn sync_tree(upper: &Path) -> io::Result<()> {
    Ok(sync_below(&OwnerAccess::default(), &Handle::open_root(upper)?)?)
}

impl Upper {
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
