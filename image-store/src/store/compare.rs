//! How the files of two images differ. Data is read only where it lies in different places.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use plyfs_erofs::{self as erofs, BLOCK_SIZE, Body, Extent, Inode, InodeId, Tree};
use plyfs_overlay::{Change, ChangeKind};

use crate::Store;
use crate::error::{Context, refuse};

struct Files {
    tree: Tree,
    blobs: Vec<PathBuf>,
}

impl Store {
    /// What the image `name` changes in the image `base`, sorted by path. A move shows as a
    /// deletion and an addition.
    pub fn compare(&self, name: &str, base: &str) -> io::Result<Vec<Change>> {
        let _lock = self.lock_to_read()?;
        let (new, old) = (self.files(name)?, self.files(base)?);
        let mut changes = Vec::new();
        let mut pending = vec![(PathBuf::new(), Some(Tree::ROOT), Some(Tree::ROOT))];
        while let Some((path, before, after)) = pending.pop() {
            let was = before.and_then(|id| old.tree.entries(id));
            let is = after.and_then(|id| new.tree.entries(id));
            let kind = match (before, after) {
                (Some(a), Some(b)) => difference((&old, &old.tree[a]), (&new, &new.tree[b]))?,
                (Some(_), None) => Some(ChangeKind::Deleted),
                (None, _) => Some(ChangeKind::Added),
            };
            if let Some(is) = is {
                let names: BTreeSet<_> =
                    was.into_iter().flatten().chain(is).map(|it| it.0).collect();
                pending.extend(names.into_iter().rev().map(|name| {
                    (
                        path.join(name),
                        was.and_then(|it| it.get(name)).copied(),
                        is.get(name).copied(),
                    )
                }));
            }
            if let Some(kind) = kind {
                let path = if path.as_os_str().is_empty() { ".".into() } else { path };
                let mut change = Change::new(path, kind, after.map_or(was, |_| is).is_some());
                change.held = before.filter(|_| after.is_none()).map_or(0, |id| old.held_in(id));
                changes.push(change);
            }
        }
        Ok(changes)
    }

    fn files(&self, name: &str) -> io::Result<Files> {
        let files = Self::finished(&self.image(name)?.files)?;
        let index = erofs::Image::open(&files.index)?;
        let blobs = index.blobs()?.iter().map(|blob| files.blobs.join(blob.file_name())).collect();
        Ok(Files { tree: index.to_tree()?, blobs })
    }
}

impl Files {
    fn held_in(&self, top: InodeId) -> u64 {
        let (mut count, mut pending) = (0, vec![top]);
        while let Some(id) = pending.pop() {
            pending.extend(self.tree.entries(id).into_iter().flat_map(|it| it.values()));
            count += 1;
        }
        count - 1
    }

    fn place_of(&self, data: &Extent) -> io::Result<(&PathBuf, u64)> {
        let blob = usize::from(data.device).checked_sub(1).and_then(|at| self.blobs.get(at));
        let blob = blob.ok_or_else(|| refuse("an index is damaged; run `plyfs check --repair`"))?;
        Ok((blob, u64::from(data.block) * BLOCK_SIZE))
    }
}

fn difference(
    (old, a): (&Files, &Inode),
    (new, b): (&Files, &Inode),
) -> io::Result<Option<ChangeKind>> {
    let (has_same_contents, is_dir) = match (&a.body, &b.body) {
        (Body::Directory(_), Body::Directory(_)) => (true, true),
        (Body::File(x), Body::File(y)) if x.size == y.size => {
            (x.size == 0 || has_same_data([old.place_of(x)?, new.place_of(y)?], x.size)?, false)
        }
        (x, y) => (x == y, false),
    };
    let has_same_attributes = (a.permissions, a.uid, a.gid, &a.xattrs)
        == (b.permissions, b.uid, b.gid, &b.xattrs)
        && (is_dir || a.mtime == b.mtime);
    Ok(match has_same_contents {
        true => (!has_same_attributes).then_some(ChangeKind::Metadata),
        false => Some(ChangeKind::Modified),
    })
}

fn has_same_data(places: [(&PathBuf, u64); 2], size: u64) -> io::Result<bool> {
    const CHUNK: u64 = 1 << 16;
    if places[0] == places[1] {
        return Ok(true);
    }
    let [a, b] = places.map(|(path, start)| {
        let file = File::open(path).at(path)?;
        io::Result::Ok(move |offset: u64| {
            let mut chunk = vec![0; CHUNK.min(size - offset) as usize];
            file.read_exact_at(&mut chunk, start + offset).at(path).map(|()| chunk)
        })
    });
    let (a, b) = (a?, b?);
    for offset in (0..size).step_by(CHUNK as usize) {
        if a(offset)? != b(offset)? {
            return Ok(false);
        }
    }
    Ok(true)
}
