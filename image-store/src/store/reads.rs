//! The list of the files that a run reads from its image: one path on each line, in order.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use plyfs_erofs::{self as erofs, BLOCK_SIZE, Body, Tree};
use plyfs_host::Contents;
use plyfs_layer_index::{ImageFiles, Provider};

use crate::error::Context;

/// By the blob and the place in it.
type Paths = HashMap<(String, u64), PathBuf>;

#[derive(Debug)]
struct Recorder {
    list: File,
    /// The files that are not on it yet.
    unread: Mutex<Paths>,
    inner: Option<Arc<dyn Provider>>,
}

/// Has each file of `image` written to `list` when a FUSE server first reads it.
pub fn record_reads(image: &mut ImageFiles, list: &Path) -> io::Result<()> {
    let unread = paths_by_place(&erofs::Image::open(&image.index)?)?.into();
    let list = File::create(list).at(list)?;
    image.provider = Some(Arc::new(Recorder { list, unread, inner: image.provider.take() }));
    Ok(())
}

impl Provider for Recorder {
    fn contents(&self, tag: &str, stretch: Range<u64>) -> plyfs_host::Result<Option<Contents>> {
        if let Some(path) = self.unread.lock().remove(&(tag.into(), stretch.start)) {
            let line = [path.as_os_str().as_bytes(), b"\n"].concat();
            (&self.list).write_all(&line).about("cannot record a read")?;
        }
        self.inner.as_ref().map_or(Ok(None), |inner| inner.contents(tag, stretch))
    }
}

fn paths_by_place(index: &erofs::Image) -> io::Result<Paths> {
    let (tree, blobs, mut paths) = (index.to_tree()?, index.blobs()?, Paths::new());
    let mut pending = vec![(PathBuf::from("/"), Tree::ROOT)];
    while let Some((path, id)) = pending.pop() {
        let entries = tree.entries(id).into_iter().flatten();
        let entries = entries.filter(|(name, _)| !name.as_bytes().contains(&b'\n'));
        pending.extend(entries.map(|(name, &id)| (path.join(name), id)));
        if let Body::File(extent) = tree[id].body
            && let Some(blob) = blobs.get(usize::from(extent.device).wrapping_sub(1))
        {
            paths.insert((blob.tag.clone(), u64::from(extent.block) * BLOCK_SIZE), path);
        }
    }
    Ok(paths)
}

/// For each blob's tag, the blocks at which the files of `list` start. A line that names no file
/// of the image gets a warning.
#[cfg(feature = "registry")]
pub(super) fn blocks_of(list: &[u8], index: &Path) -> io::Result<HashMap<String, Vec<u32>>> {
    let index = erofs::Image::open(index)?;
    let (tree, blobs) = (index.to_tree()?, index.blobs()?);
    let (mut blocks, mut unknown) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    let list = list.strip_prefix("\u{feff}".as_bytes()).unwrap_or(list);
    for line in list.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty()) {
        match resolve(&tree, line).or_else(|| resolve(&tree, line.trim_ascii())) {
            Some(Body::File(extent)) => {
                let blob = blobs.get(usize::from(extent.device).wrapping_sub(1));
                blob.inspect(|blob| blocks.entry(blob.tag.clone()).or_default().push(extent.block));
            }
            _ => unknown.push(line),
        }
    }
    if let Some(first) = unknown.first() {
        let (count, first) = (unknown.len(), String::from_utf8_lossy(first));
        tracing::warn!("the image has no file for {count} of the listed paths, such as {first:?}");
    }
    Ok(blocks)
}

/// Follows symlinks, as a program in the image would.
#[cfg(feature = "registry")]
fn resolve<'a>(tree: &'a Tree, path: &'a [u8]) -> Option<&'a Body> {
    let backwards = |path: &'a [u8]| path.rsplit(|&byte| byte == b'/');
    let (mut ahead, mut way, mut symlinks) = (Vec::from_iter(backwards(path)), Vec::new(), 0);
    while let Some(name) = ahead.pop() {
        match name {
            b"" | b"." => {}
            b".." => drop(way.pop()),
            name => {
                let dir = tree.entries(way.last().copied().unwrap_or(Tree::ROOT))?;
                let id = *dir.get(std::ffi::OsStr::from_bytes(name))?;
                let Body::Symlink(target) = &tree[id].body else {
                    way.push(id);
                    continue;
                };
                symlinks += 1;
                (symlinks <= crate::layer::limits::SYMLINKS.most).then_some(())?;
                if target.as_bytes().starts_with(b"/") {
                    way.clear();
                }
                ahead.extend(backwards(target.as_bytes()));
            }
        }
    }
    Some(&tree[*way.last()?].body)
}
