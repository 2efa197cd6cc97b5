//! The changes as the steps that a layer without redirects would take.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use plyfs_layer_index::markers::{OPAQUE, REDIRECT};
use plyfs_layer_index::oci_markers::{OPAQUE_FILE, OPAQUE_KEYS, whiteout_of};
use plyfs_layer_index::{Entry, Error, FileKind, Metadata, Result, Timestamp};
use rustix::io::Errno;

use super::walk::Pair;
use super::{ChangeSet, Seen, Side};

/// As for the kernel.
const MOST_SYMLINKS: usize = 40;

/// The entries are those of the merged view.
#[doc(hidden)]
pub enum Step {
    Put(PathBuf, Entry, Metadata),
    Delete(PathBuf),
}

impl ChangeSet<'_> {
    /// Counts the lower folders among the changes too, which leaves only the image before them.
    #[doc(hidden)]
    pub fn with_folders(mut self) -> Result<Self> {
        let folders = self.before.folders();
        self.before = self.before.restacked(None, folders)?;
        self.top += folders;
        self.records = Default::default();
        Ok(self)
    }

    /// Each directory comes before its entries. Times after `latest` count as that.
    #[doc(hidden)]
    pub fn steps(&self, latest: Option<Timestamp>) -> Result<Vec<Step>> {
        let (mut steps, mut entered) = (Vec::new(), HashSet::new());
        // Backwards, so that a directory knows whether something in it has changed.
        for pair in self.pairs(|_| Ok(()))?.into_iter().rev() {
            self.refuse_if_symlink_is_lost(&pair)?;
            let is_needed = match (&pair.old, &pair.new) {
                (Some(old), Some(new)) if !entered.remove(&pair.path) => {
                    self.differs_at_all(old, new, latest).map_err(|error| pair.blame(error))?
                }
                _ => true,
            };
            if !is_needed {
                continue;
            }
            entered.extend(pair.path.parent().map(Path::to_owned));
            let is_socket =
                pair.new.as_ref().is_some_and(|new| new.metadata.kind == FileKind::Socket);
            steps.extend(
                pair.new.clone().map(|new| Step::Put(pair.path.clone(), new.entry, new.metadata)),
            );
            // A tar cannot hold a socket, and what that replaced must not come back.
            if pair.new.is_none() || is_socket && pair.old.is_some() {
                steps.push(Step::Delete(pair.path));
            }
        }
        steps.reverse();
        Ok(steps)
    }

    /// Where `path` leads for a process whose root is one side's, without symlinks or dots. Its end
    /// need not exist.
    #[doc(hidden)]
    pub fn real_path(&self, side: Side, path: &Path) -> Result<PathBuf> {
        let (tree, mut real, mut rest) = (self.tree(side), PathBuf::new(), path.to_owned());
        for _ in 0..=MOST_SYMLINKS {
            let mut names = rest.components();
            let target = loop {
                match names.next() {
                    None => return Ok(real),
                    Some(Component::RootDir) => real.clear(),
                    Some(Component::ParentDir) => drop(real.pop()),
                    Some(Component::Normal(name)) => match tree.resolve(&real.join(name))? {
                        Some((link, found)) if found.kind == FileKind::Symlink => {
                            break tree.read_link(&link)?;
                        }
                        _ => real.push(name),
                    },
                    Some(_) => {}
                }
            };
            rest = Path::new(&target).join(names);
        }
        Err(Errno::LOOP.into())
    }

    /// Whoever adds a folder `bin` to an image that has `bin -> usr/bin` means to add programs, but
    /// a layer would take all the others away.
    fn refuse_if_symlink_is_lost(&self, pair: &Pair) -> Result<()> {
        let (Some(old), Some(new), path) = (&pair.old, &pair.new, &pair.path) else {
            return Ok(());
        };
        if old.metadata.kind != FileKind::Symlink
            || !new.metadata.is_dir()
            || self.replaces_on_purpose(path, &new.entry)?
        {
            return Ok(());
        }
        let real = match self.real_path(Side::Before, path) {
            Err(error) if error.is(Errno::LOOP) => return Ok(()),
            real => real?,
        };
        if !self.metadata(Side::Before, &real)?.is_some_and(|found| found.is_dir()) {
            return Ok(());
        }
        let (link, real) = (Path::new("/").join(path), Path::new("/").join(real));
        let cause = format!(
            "the folder {path:?} would replace the image's symlink {link:?}, and so hide what \
             {real:?} holds; move its contents there, or first commit a step that removes the symlink"
        );
        Err(Error::because(Errno::EXIST, cause))
    }

    /// Whether the changes say that what the image had at `path` was removed.
    fn replaces_on_purpose(&self, path: &Path, dir: &Entry) -> Result<bool> {
        let (tree, name) = (&self.after, path.file_name().unwrap_or_default());
        let Some((parent, _)) = tree.resolve(path.parent().unwrap_or(path))? else {
            return Ok(true);
        };
        let markers = [OPAQUE, REDIRECT].map(|marker| tree.rules().namespace.key(marker));
        let is_marker =
            |key: &OsString| markers.contains(key) || OPAQUE_KEYS.iter().any(|it| key == it);
        let mut next_layer = 0;
        while let Some(part) = dir.beneath(next_layer) {
            if part.layer() >= self.top || tree.xattr_names(&part)?.iter().any(is_marker) {
                return Ok(true);
            }
            next_layer = part.layer() + 1;
        }
        // The symlink may already be gone beneath the folder's last layer.
        let beneath = parent.beneath(next_layer).map(|parent| tree.lookup(&parent, name));
        Ok(beneath.transpose()?.flatten().is_none_or(|(entry, _)| entry.layer() < self.top)
            || tree.names_in_top(dir, self.top)?.iter().any(|name| name == OPAQUE_FILE)
            || tree.names_in_top(&parent, self.top)?.contains(&whiteout_of(name)))
    }

    /// The cheap reasons come first, so that no data is read that need not be.
    fn differs_at_all(&self, old: &Seen, new: &Seen, latest: Option<Timestamp>) -> Result<bool> {
        let (a, b) = (&old.metadata, &new.metadata);
        let clamped = |time: Timestamp| latest.map_or(time, |latest| latest.min(time));
        Ok(a.is_hard_linked()
            || b.is_hard_linked()
            || clamped(a.mtime) != clamped(b.mtime)
            || (a.uid, a.gid) != (b.uid, b.gid)
            || !self.has_same_attributes(old, new)?
            || !self.has_same_contents(old, new)?)
    }
}
