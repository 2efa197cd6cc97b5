//! Making the upper layer need nothing of the lower entries that it hides, which are about to go.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_layer_index::host::{Access, Object};
use plyfs_layer_index::markers::{OPAQUE, REDIRECT};
use plyfs_layer_index::oci_markers::hidden_by;
use plyfs_layer_index::{Error, FileKind, Result};
use rustix::io::Errno;

use crate::copy_up::Need;
use crate::inode::{Node, Storage};
use crate::overlay::Overlay;
use crate::upper::Upper;

impl Overlay {
    /// Leaves no redirect, no metacopy file and no `.wh.` file.
    pub(super) fn detach_upper(&self, upper: &Upper) -> Result<()> {
        if self.root.storage() == Storage::Upper {
            return Err(Error::because(
                Errno::INVAL,
                "the upper layer hides all lower ones; mount it as a lower instead",
            ));
        }
        for node in self.nodes.all().iter().filter(|node| node.is_removed() && !node.is_dir()) {
            self.outlive_lower_name(upper, node)?;
        }
        // The walk below merges each lower directory that it meets, whatever its size.
        if !upper.rules().oci_whiteouts && !borrows_from_lowers(upper)? {
            return Ok(());
        }
        let mut pending = vec![self.root.clone()];
        while let Some(dir) = pending.pop() {
            let names = self.reading(&dir, |dir| self.names_in_upper(dir))?;
            for name in &names {
                match self.child(&dir, name)? {
                    Some(child) if child.is_dir() => {
                        self.detach_directory(upper, &dir, &child)?;
                        pending.push(child);
                    }
                    Some(child) => self.copy_up(upper, &child, Need::Data)?,
                    None => {}
                }
            }
            for name in names.iter().filter(|name| self.is_marker_file(name)) {
                self.retire_marker_file(upper, &dir, name)?;
            }
        }
        Ok(())
    }

    fn detach_directory(&self, upper: &Upper, parent: &Arc<Node>, dir: &Arc<Node>) -> Result<()> {
        let handle = self.upper_handle(dir, Access::Inspect)?;
        let object = Object::Open(&handle);
        let was_moved = upper.marker(object, REDIRECT)?.is_some();
        if was_moved {
            self.copy_up_subtree(upper, dir)?;
        }
        // However it came to hide the lower directory of its name, it says so in one way from here on.
        let hides = dir.storage() == Storage::Upper
            && self.index.rules().oci_whiteouts
            && self.reading(parent, |parent| Ok(parent.lower.is_some()))?;
        if was_moved || hides {
            upper.set_marker(object, OPAQUE, b"y")?;
            upper.remove_marker(object, REDIRECT)?;
            upper.sync(&handle)?;
        }
        Ok(())
    }

    fn retire_marker_file(&self, upper: &Upper, node: &Arc<Node>, marker: &OsStr) -> Result<()> {
        let hidden = hidden_by(marker).unwrap_or_default();
        let locked = self.lock([node])?;
        let dir = locked.dir(node)?;
        upper.keeping_times(dir.writable()?, || {
            if plyfs_layer_index::host::is_plain_name(hidden) && !self.is_marker_file(hidden) {
                self.replace_whiteout_file(dir, hidden)?;
            }
            match upper.remove((dir.writable()?, marker), FileKind::File) {
                Err(error) if error.is(Errno::NOENT) => Ok(()),
                other => other,
            }
        })
    }
}

/// Whether any upper entry is a redirect or a metacopy file.
fn borrows_from_lowers(upper: &Upper) -> Result<bool> {
    let mut open = vec![(upper.root().reopen(Access::Inspect)?, upper.list(upper.root())?)];
    while let Some((dir, names)) = open.last_mut() {
        let Some(name) = names.pop() else {
            open.pop();
            continue;
        };
        let Some(mut real) = upper.metadata_of(dir, &name)? else { continue };
        let markers = upper.markers(Object::At(dir, &name), &mut real)?;
        if markers.metacopy || markers.has_redirect() {
            return Ok(true);
        }
        if real.is_dir() {
            let below = upper.open(dir, &name, FileKind::Directory, Access::Inspect)?;
            let names = upper.list(&below)?;
            open.push((below, names));
        }
    }
    Ok(false)
}
