//! A list of changes must account for every difference between two trees, and claim no other.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use plyfs_overlay::{Change, ChangeKind};

use crate::model::Tree;

pub(crate) fn check(changes: &[Change], before: &Tree, after: &Tree) {
    let listed = |path: &Path, kind| changes.iter().find(|it| it.path == path && it.kind == kind);
    // Where an entry was, if the list is right about renames.
    let old_path = |path: &Path| -> PathBuf {
        let renamed = path.ancestors().find_map(|above| listed(above, ChangeKind::Renamed));
        let Some(Change { path: to, from: Some(from), .. }) = renamed else { return path.into() };
        from.components().chain(path.strip_prefix(to).unwrap().components()).collect()
    };
    let (mut kept, mut replaced) = (BTreeSet::new(), BTreeSet::new());
    for (path, new) in after {
        let was_at = old_path(path);
        let allowed: &[_] = match before.get(&was_at) {
            None => &[Some(ChangeKind::Added)],
            Some(old) if old.content != new.content => &[Some(ChangeKind::Modified)],
            Some(old) if (old.mode, &old.xattrs) != (new.mode, &new.xattrs) => {
                &[Some(ChangeKind::Metadata)]
            }
            Some(_) if new.is_dir() => &[None],
            Some(old) => match (old.mtime, new.mtime) {
                (Some(old), Some(new)) if old == new => &[None],
                (Some(_), _) | (_, Some(_)) => &[Some(ChangeKind::Metadata)],
                (None, None) => &[None, Some(ChangeKind::Metadata)],
            },
        };
        let said = changes.iter().find(|it| it.path == *path && it.kind != ChangeKind::Renamed);
        assert!(allowed.contains(&said.map(|it| it.kind)), "{path:?}: {allowed:?} in {changes:#?}");
        if !new.is_dir() {
            replaced.insert(was_at.clone());
        }
        kept.insert(was_at);
    }
    for change in changes {
        let (was_at, is_deleted) = (old_path(&change.path), change.kind == ChangeKind::Deleted);
        assert_eq!(after.contains_key(&change.path), !is_deleted, "{change:?}");
        assert!(change.kind == ChangeKind::Added || before.contains_key(&was_at), "{change:?}");
        replaced.extend(is_deleted.then_some(was_at));
    }
    for path in before.keys().filter(|path| !kept.contains(*path)) {
        let is_told = path.ancestors().any(|above| replaced.contains(above));
        assert!(is_told, "the loss of {path:?} is not in {changes:#?}");
    }
}
