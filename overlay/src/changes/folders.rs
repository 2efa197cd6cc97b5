//! Which attributes of a directory the view changed. Most upper directories were only passed through.

use std::path::Path;

use plyfs_layer_index::Result;

use super::{ChangeSet, Seen};
use crate::posix::acl;
use crate::records::{Base, Stamp, belongs_to_place, is_same_id};

/// The attributes in which an upper directory differs both from how it began and from the lower one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Edits {
    pub(crate) mode: bool,
    pub(crate) user: bool,
    pub(crate) group: bool,
    pub(crate) xattrs: bool,
    /// It was not copied up but made, so an attribute that it lacks was not removed.
    pub(crate) was_made: bool,
    pub(crate) time: bool,
}

impl Edits {
    /// A directory's time only tells of its entries.
    pub(crate) fn matter(self) -> bool {
        self.mode || self.user || self.group || self.xattrs
    }

    /// Whether the lower directory has changed in one of them too.
    pub(super) fn collide(self, base: &Stamp, now: &Stamp) -> bool {
        self.mode && base.mode != now.mode
            || self.user && !is_same_id(base.uid, now.uid)
            || self.group && !is_same_id(base.gid, now.gid)
            || self.xattrs && base.xattrs != now.xattrs
    }
}

impl ChangeSet<'_> {
    /// For two directories at `path` that merge.
    pub(super) fn edits(&self, path: &Path, old: &Seen, new: &Seen) -> Result<Edits> {
        let real = Stamp::of(&self.before, &old.entry, &old.metadata)?;
        let now = Stamp::of(&self.after, &new.entry, &new.metadata)?;
        let (made, is_root) = (self.records.made.get(path), path.as_os_str().is_empty());
        let start = match (made, self.records.bases.get(path)) {
            (Some(made), _) => *made,
            (None, Some(Base::Was(base))) if base.is_dir() => *base,
            _ if is_root => self.guess_root(real, now, new)?,
            _ => real,
        };
        let differs =
            |is_same: fn(&Stamp, &Stamp) -> bool| !is_same(&now, &real) && !is_same(&now, &start);
        Ok(Edits {
            mode: differs(|a, b| a.mode == b.mode),
            user: differs(|a, b| is_same_id(a.uid, b.uid)),
            group: differs(|a, b| is_same_id(a.gid, b.gid)),
            xattrs: differs(|a, b| a.xattrs == b.xattrs),
            was_made: made.is_some() || is_root,
            time: now.mtime != start.mtime && real.mtime <= now.ctime,
        })
    }

    /// How a root without records began: as `mkdir` or an earlier release would have made it.
    fn guess_root(&self, real: Stamp, now: Stamp, root: &Seen) -> Result<Stamp> {
        let looks_new = [0o755, 0o775, real.mode & 0o7777 | 0o700].contains(&(now.mode & 0o7777));
        let mut has_own_xattr = false;
        for key in self.after.xattr_names(&root.entry)? {
            has_own_xattr |= self.after.rules().shown_name(&key).is_some()
                && !belongs_to_place(&key)
                && !acl::is_acl(&key)
                && match self.before.xattr_names(&self.before.root())?.contains(&key) {
                    true => {
                        self.before.xattr(&self.before.root(), &key)?
                            != self.after.xattr(&root.entry, &key)?
                    }
                    false => true,
                };
        }
        Ok(Stamp {
            mode: if looks_new { now.mode } else { real.mode },
            xattrs: if has_own_xattr { real.xattrs } else { now.xattrs },
            mtime: real.mtime,
            ..now
        })
    }
}
