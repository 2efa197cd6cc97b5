//! Moving files to the front of a tar, where that cannot change what the tar means.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;

use plyfs_erofs::{Body, Tree};
use plyfs_layer_index::oci_markers::{OPAQUE_FILE, hidden_by};

use super::apply::clean;
use super::tar_reader::{Content, TarEntry};

/// Which of `entries` go first, in their new order: the files that start at `blocks`, each after
/// its directories. `None` if the tar depends on its order in any further way. `below` is
/// what the layer goes onto, if that is known.
pub(super) fn first_entries(
    entries: &[&TarEntry],
    blocks: &[u32],
    below: Option<&Tree>,
) -> Option<Vec<usize>> {
    let paths = entries.iter().map(|entry| clean(&entry.path, true).ok());
    let paths = paths.collect::<Option<Vec<_>>>()?;
    let places = places_if_tidy(entries, &paths, below)?;
    let files = entries.iter().enumerate().filter_map(|(at, entry)| match body_of(entry)? {
        Body::File(extent) if extent.size > 0 => Some((extent.block, at)),
        _ => None,
    });
    let files: HashMap<_, _> = files.collect();
    let (mut first, mut is_taken) = (Vec::new(), vec![false; entries.len()]);
    for &file in blocks.iter().filter_map(|block| files.get(block)) {
        let way = (0..paths[file].len()).flat_map(|depth| {
            let dir = &paths[file][..depth];
            // Not every unpacker spares what came before an opaque mark.
            let mark = [dir, &[OsStr::new(OPAQUE_FILE)]].concat();
            [places.get(dir).copied(), places.get(&mark[..]).copied()]
        });
        let way = way.flatten().chain([file]);
        first.extend(way.filter(|&at| !std::mem::replace(&mut is_taken[at], true)));
    }
    Some(first)
}

/// Where each path is, if none is there twice, is also deleted, or comes before its directory or
/// before what it is a hard link to. A directory may be left out, unless it is a symlink below,
/// through which two paths could lead to one file.
fn places_if_tidy<'a>(
    entries: &[&TarEntry],
    paths: &'a [Vec<&'a OsStr>],
    below: Option<&Tree>,
) -> Option<HashMap<&'a [&'a OsStr], usize>> {
    let mut places: HashMap<&[&OsStr], usize> = HashMap::new();
    let mut left_out = HashSet::new();
    for (at, path) in paths.iter().enumerate() {
        for dir in (1..path.len()).map(|depth| &path[..depth]) {
            let is_directory = match places.get(dir) {
                Some(&place) => matches!(body_of(entries[place])?, Body::Directory(_)),
                None => !left_out.insert(dir) || has_only_directories(below?, dir),
            };
            is_directory.then_some(())?;
        }
        if let Content::HardLink(target) = &entries[at].content
            && !places.contains_key(&clean(target, true).ok()?[..])
        {
            return None;
        }
        if places.insert(path, at).is_some() || left_out.contains(&path[..]) {
            return None;
        }
    }
    let deletes_own = |path: &Vec<&OsStr>| {
        let hidden =
            path.split_last().and_then(|(name, dir)| Some([dir, &[hidden_by(name)?]].concat()));
        hidden.is_some_and(|hidden| {
            places.contains_key(&hidden[..]) || left_out.contains(&hidden[..])
        })
    };
    (!paths.iter().any(deletes_own)).then_some(places)
}

/// Whether `path` is a directory of `tree`, or missing from one.
fn has_only_directories(tree: &Tree, path: &[&OsStr]) -> bool {
    let mut id = Tree::ROOT;
    for &name in path {
        let Some(entries) = tree.entries(id) else { return false };
        let Some(&child) = entries.get(name) else { return true };
        id = child;
    }
    tree.entries(id).is_some()
}

pub(super) fn body_of(entry: &TarEntry) -> Option<&Body> {
    match &entry.content {
        Content::Inode(inode) => Some(&inode.body),
        Content::HardLink(_) => None,
    }
}
