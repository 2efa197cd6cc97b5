//! Making the upper layer need nothing of the lower entries that it hides, which are about to go.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_host::{Access, Object};
use plyfs_layer_index::markers::{OPAQUE, REDIRECT};
use plyfs_layer_index::oci_markers::hidden_by;
use plyfs_layer_index::{Error, FileKind, Result};
use rustix::io::Errno;

use crate::copy_up::{Need, Writer};
use crate::inode::Node;
use crate::upper::Upper;

impl Writer<'_> {
    /// Leaves no redirect, no metacopy file and no `.wh.` file.
    pub(crate) fn detach_upper(&self) -> Result<()> {
        if self.tree.root().is_all_upper() {
            return Err(Error::because(
                Errno::INVAL,
                "the upper layer hides all lower ones; mount it as a lower instead",
            ));
        }
        for node in self.tree.inodes.all().iter().filter(|node| node.is_removed() && !node.is_dir())
        {
            self.outlive_lower_name(node)?;
        }
        // The walk below merges each lower directory that it meets, whatever its size.
        if !self.upper.rules().oci_whiteouts && !borrows_from_lowers(self.upper)? {
            return Ok(());
        }
        let mut pending = vec![self.tree.root().clone()];
        while let Some(dir) = pending.pop() {
            let names = self.tree.reading(&dir, |dir| self.tree.names_in_upper(dir))?;
            for name in &names {
                match self.tree.child(&dir, name)? {
                    Some(child) if child.is_dir() => {
                        self.detach_directory(&dir, &child)?;
                        pending.push(child);
                    }
                    Some(child) => self.copy_up(&child, Need::Data)?,
                    None => {}
                }
            }
            for name in names.iter().filter(|name| self.tree.is_marker_file(name)) {
                self.retire_marker_file(&dir, name)?;
            }
        }
        Ok(())
    }

    fn detach_directory(&self, parent: &Arc<Node>, dir: &Arc<Node>) -> Result<()> {
        let handle = self.tree.upper_handle(dir, Access::Inspect)?;
        let object = Object::Open(&handle);
        let was_moved = self.upper.marker(object, REDIRECT)?.is_some();
        if was_moved {
            self.copy_up_subtree(dir)?;
        }
        // However it came to hide the lower directory of its name, it says so in one way from here on.
        let hides = dir.is_all_upper()
            && self.tree.index.rules().oci_whiteouts
            && self.tree.reading(parent, |parent| Ok(parent.lower.is_some()))?;
        if was_moved || hides {
            self.upper.set_marker(object, OPAQUE, b"y")?;
            self.upper.remove_marker(object, REDIRECT)?;
            self.upper.sync(&handle)?;
        }
        Ok(())
    }

    fn retire_marker_file(&self, node: &Arc<Node>, marker: &OsStr) -> Result<()> {
        let hidden = hidden_by(marker).unwrap_or_default();
        let locked = self.tree.lock([node])?;
        let dir = locked.dir(node)?;
        self.upper.keeping_times(dir.writable()?, || {
            if plyfs_host::is_plain_name(hidden) && !self.tree.is_marker_file(hidden) {
                self.tree.replace_whiteout_file(dir, hidden)?;
            }
            match self.upper.remove((dir.writable()?, marker), FileKind::File) {
                Err(error) if error.is(Errno::NOENT) => Ok(()),
                other => other,
            }
        })
    }

    /// Keeps a removed file within reach while its name goes from the topmost lower layer.
    fn outlive_lower_name(&self, node: &Arc<Node>) -> Result<()> {
        let lower = node.visible_lower().filter(|_| node.kind == FileKind::File);
        match lower
            .map_or(Ok(None), |lower| self.tree.index.pin(&lower, || self.tree.share_of_budget()))?
        {
            Some(pinned) => node.state().set_lower(Some(pinned)),
            None => self.copy_up(node, Need::Data)?,
        }
        Ok(())
    }
}

/// Whether any upper entry is a redirect or a metacopy file.
fn borrows_from_lowers(upper: &Upper) -> Result<bool> {
    let mut borrows = false;
    upper.walk("read", |(dir, name), _, real| {
        let markers = upper.markers(Object::At(dir, name), &mut real.clone())?;
        borrows |= markers.metacopy || markers.has_redirect();
        Ok(())
    })?;
    Ok(borrows)
}
