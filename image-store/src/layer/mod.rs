//! One layer: from a tar to a blob and a recipe, back to the same tar, and onto a tree.
//!
//! The blob is an EROFS image of the layer alone. The recipe is the tar without its files' data.

mod acl_text;
mod apply;
#[cfg(feature = "registry")]
pub(crate) mod estargz;
mod header;
mod ingest;
pub(crate) mod limits;
pub(crate) mod merge;
pub(crate) mod owners;
mod pack;
mod pax;
mod recipe;
#[cfg(feature = "registry")]
mod reorder;
mod sparse;
#[cfg(feature = "registry")]
pub(crate) mod table;
mod tar_reader;
#[cfg(test)]
mod tests;
pub(crate) mod unpack;

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plyfs_erofs::Tree;
use plyfs_layer_index::{Entry, Error, Index, Metadata};

use self::apply::{Applier, Onto};
pub(crate) use self::header::{BLOCK, is_tar_header};
pub(crate) use self::ingest::ingest;
pub(crate) use self::pack::{Packer, pack_folder};
pub(crate) use self::recipe::rebuild;
use self::tar_reader::TarReader;

/// Puts the layer of `recipe` on top of `tree`. Its files lie on `device`.
pub(crate) fn apply(tree: &mut Tree, recipe: &File, device: u16) -> io::Result<()> {
    let mut source = recipe::Reader::new(recipe)?;
    let applied =
        Applier::new(tree, Onto::EarlierLayers, device).run(&mut TarReader::new(&mut source));
    // Damage comes first, as it can look like any fault of the layer.
    source.finish().and(applied)
}

/// Visits every entry by its relative path: a directory, and then its entries in order.
fn walk(
    index: &Index,
    mut visit: impl FnMut(&Path, &Entry, Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let mut pending = vec![(PathBuf::new(), index.root(), index.metadata(&index.root())?)];
    while let Some((path, entry, metadata)) = pending.pop() {
        visit(&path, &entry, metadata)?;
        if !metadata.is_dir() {
            continue;
        }
        let blame = |error: Error| in_entry(path.as_os_str().as_bytes(), error.into());
        let start = pending.len();
        for (_, name) in index.names(&entry, 0).map_err(blame)? {
            let child = index.lookup(&entry, name).map_err(blame)?;
            pending.extend(child.map(|(child, metadata)| (path.join(name), child, metadata)));
        }
        pending[start..].reverse();
    }
    Ok(())
}

/// Names the entry that `error` is about.
fn in_entry(path: &[u8], error: io::Error) -> io::Error {
    const LONGEST_SHOWN: usize = 1024;
    let shown = String::from_utf8_lossy(&path[..path.len().min(LONGEST_SHOWN)]);
    io::Error::new(error.kind(), format!("entry {shown:?}: {error}"))
}
