//! Sealing: what the upper layer holds becomes a lower layer, and the view stays the same.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use plyfs_host::{Access, At, Handle, Object, Rename};
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{Error, Metadata, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::Pause;
use crate::changes::{LayerSize, readable_mode};
use crate::options::{upper_in, work_in};
use crate::records::{RECORDS_FILE, originals};
use crate::sys;
use crate::upper::{Upper, visit_layer};

impl Pause<'_> {
    /// Moves the upper's entries and records into the first of the folders `sealed`, and makes those
    /// the sealed layers. The others must show what the present ones do.
    ///
    /// Nothing is synced, and a second call finishes what a crash left. After an error the overlay
    /// must not be used.
    pub fn seal(&mut self, sealed: &[PathBuf]) -> Result<LayerSize> {
        let home = sealed.first().ok_or(Errno::INVAL)?;
        let (root, work) = (make_folder(&upper_in(home))?, make_folder(&work_in(home))?);
        let mut size = LayerSize::default();
        visit_layer(&root, |_, _, file| {
            size.add(file);
            Ok(())
        })?;
        self.alone(|writer, reports| {
            let (tree, upper) = (writer.tree, writer.upper);
            // A file that is open without a name may have one that nobody has looked up.
            tree.hold_upper_files(reports)?;
            upper.walk("seal", |at, _, real| {
                size.add(real);
                make_readable(upper, at, real)
            })?;
            if work.metadata_of(RECORDS_FILE.as_ref())?.is_none() {
                copy_markers(upper, &root)?;
            }
            for name in [RECORDS_FILE, originals::FOLDER].map(AsRef::as_ref) {
                if upper.work_parent().metadata_of(name)?.is_some()
                    && work.metadata_of(name)?.is_none()
                {
                    upper.work_parent().rename(name, (&work, name), Rename::Replace)?;
                }
            }
            let before = upper.metadata(upper.root())?;
            for name in upper.list(upper.root())? {
                upper.rename((upper.root(), &name), (&root, &name), Rename::Replace)?;
            }
            root.set_permissions(before.permissions | 0o700)?;
            [upper.root(), &root]
                .into_iter()
                .try_for_each(|dir| sys::restore_times(dir, &before))?;
            tree.restack(&uppers(sealed), reports)?;
            writer.recorder.begin_next_log(upper)
        })?;
        Ok(size)
    }

    /// Puts other sealed layers under an upper that has no entries. After an error the overlay must
    /// not be used.
    pub fn restack(&mut self, sealed: &[PathBuf]) -> Result<()> {
        if self.has_entries()? {
            return Err(Error::because(Errno::NOTEMPTY, "the upper layer must be sealed first"));
        }
        self.alone(|writer, reports| writer.tree.restack(&uppers(sealed), reports))
    }
}

fn uppers(homes: &[PathBuf]) -> Vec<PathBuf> {
    homes.iter().map(|home| upper_in(home)).collect()
}

fn make_folder(path: &Path) -> Result<Handle> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    Ok(Handle::open_root(path)?)
}

/// Stores a mode that would keep the server from reading the file.
fn make_readable(upper: &Upper, (dir, name): At<'_>, real: &Metadata) -> Result<()> {
    let Some(mode) = readable_mode(real).filter(|_| upper.rules().stored_owners) else {
        return Ok(());
    };
    let (file, mut shown) = (upper.open(dir, name, real.kind, Access::Inspect)?, *real);
    upper.markers(Object::Open(&file), &mut shown)?;
    upper.store(&file, &StoredStat::of(&shown))?;
    upper.set_permissions(&file, mode)
}

/// Among them is what ties the layer to its records.
fn copy_markers(upper: &Upper, root: &Handle) -> Result<()> {
    let from = Object::Open(upper.root());
    for key in from.xattr_names()?.iter().filter(|key| key.as_encoded_bytes().starts_with(b"user."))
    {
        if let Some(value) = upper.as_owner(&[from], || Ok(from.xattr(key)?))? {
            Object::Open(root).set_xattr(key, &value, XattrFlags::empty())?;
        }
    }
    Ok(())
}
