//! Refusing to apply names that the target's filesystem cannot keep apart.
//!
//! Other programs read the target, so it must get no escaped name. Only the filesystem knows which
//! names it takes for one, so those of a doubtful directory are tried out on it.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plyfs_host::{Access, ESCAPED, Handle, Object, PORTABLE};
use plyfs_layer_index::{Entry, Error, FileKind, Result};
use rustix::io::Errno;

use super::phases::Apply;
use super::temporary::{clear, hidden_name, retire};
use crate::work::{Shape, make};

/// An upper directory, with what the target and all lower layers keep of it.
struct Visit {
    path: PathBuf,
    from: Handle,
    to: Option<Handle>,
    lower: Option<Entry>,
    /// Subdirectories that are still to be visited.
    below: Vec<OsString>,
}

impl Apply<'_> {
    pub(super) fn check_names(&self) -> Result<()> {
        if !PORTABLE {
            return Ok(());
        }
        let (from, to) = (self.upper.root().duplicate()?, self.target.duplicate()?);
        let mut open =
            vec![self.visit(PathBuf::new(), from, Some(to), Some(self.lowers.root()))?];
        while let Some(parent) = open.last_mut() {
            let Some(name) = parent.below.pop() else {
                open.pop();
                continue;
            };
            let from =
                self.upper.open(&parent.from, &name, FileKind::Directory, Access::Inspect)?;
            let opaque = self.upper.markers(Object::Open(&from), &mut from.metadata()?)?.opaque;
            let there = parent.to.as_ref().map_or(Ok(None), |to| to.metadata_of(&name))?;
            let merges = !opaque && there.is_none_or(|there| there.is_dir());
            let to = parent.to.as_ref().filter(|_| merges && there.is_some());
            let to = to.map(|to| to.open_dir(&name)).transpose()?;
            let lower = parent.lower.as_ref().filter(|_| merges);
            let lower = lower.map_or(Ok(None), |lower| self.lowers.lookup(lower, &name))?;
            let lower = lower.map(|(entry, _)| entry).filter(Entry::is_dir);
            let next = self.visit(parent.path.join(name), from, to, lower)?;
            open.push(next);
        }
        Ok(())
    }

    fn visit(
        &self,
        path: PathBuf,
        from: Handle,
        to: Option<Handle>,
        lower: Option<Entry>,
    ) -> Result<Visit> {
        let (mut kept, mut added, mut below) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        if let Some(to) = &to {
            to.list(|name| kept.extend([name.to_owned()]))?;
        }
        for name in self.upper.list(&from)? {
            let Some(item) = self.item((&from, &name), None)? else { continue };
            let is_dir = item.real.is_dir();
            below.extend(is_dir.then(|| name.clone()));
            let is_written = if item.is_whiteout {
                kept.remove(&name);
                self.shows_deeper(lower.as_ref(), &name)
            } else {
                is_dir || lower.is_none() || self.changed.contains(&path.join(&name))
            };
            added.extend((is_written && !kept.contains(&name)).then_some(name));
        }
        let mut seen = HashSet::new();
        let is_plain = |name: &OsString| {
            name.is_ascii()
                && !name.as_bytes().starts_with(ESCAPED)
                && seen.insert(name.to_ascii_lowercase())
        };
        if !added.is_empty() && !kept.iter().chain(&added).all(is_plain) {
            self.on_trial_folder(|trial| rehearse(trial, &kept, &added, &path))?;
        }
        Ok(Visit { path, from, to, lower, below })
    }

    /// Gives `step` an empty directory of the target's filesystem: in the work folder if that is on it.
    fn on_trial_folder(&self, step: impl FnOnce(&Handle) -> Result<()>) -> Result<()> {
        let (upper, shape) = (self.upper, Shape::plain(FileKind::Directory));
        if upper.root().metadata()?.filesystem == self.target.metadata()?.filesystem {
            let (_staged, trial) = upper.work().stage(shape)?;
            return step(&trial);
        }
        upper.keeping_times(upper.root(), || {
            let name = hidden_name(upper, upper.root())?;
            upper.sync(upper.root())?;
            let at = (self.target, &*name);
            let outcome = upper.keeping_times(self.target, || {
                let outcome = make(at, shape, 0o700).and_then(|trial| step(&trial));
                clear(at).map(|()| outcome)
            })?;
            upper.sync(self.target)?;
            retire(upper, (upper.root(), self.target), &name).and(outcome)
        })
    }
}

fn rehearse(
    trial: &Handle,
    kept: &BTreeSet<OsString>,
    added: &BTreeSet<OsString>,
    path: &Path,
) -> Result<()> {
    let create = |name: &OsStr| make((trial, name), Shape::plain(FileKind::File), 0o600).map(drop);
    kept.iter().try_for_each(|name| create(name))?;
    for name in added {
        if trial.escapes(name)? {
            let why = format!(
                "cannot apply {:?}: the lower folder cannot hold that name, or not beside one that \
                 differs only by case or Unicode form; nothing was applied, so rename it or use commit",
                path.join(name)
            );
            return Err(Error::because(Errno::EXIST, why));
        }
        create(name)?;
    }
    Ok(())
}
