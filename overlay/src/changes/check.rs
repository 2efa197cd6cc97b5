//! Finding what is needless or broken in an upper layer and its work folder.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use plyfs_host::Handle;
use plyfs_layer_index::markers::{REDIRECT, is_whiteout_device};
use plyfs_layer_index::{Entry, Error, FileKind, Index, Metadata, Result};
use rustix::io::Errno;

use super::{ChangeSet, Side};
use crate::copy_up::Writer;
use crate::options::{Config, staging_folder};
use crate::overlay::Overlay;
use crate::tree::Cause;
use crate::upper::{Upper, visit_layer};

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// Relative to the upper layer's root. That of a leftover is absolute.
    pub path: PathBuf,
    /// What is wrong with it.
    pub flaw: Flaw,
    /// Whether it has been put right.
    pub repaired: bool,
}

/// What can be wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// A whiteout that hides nothing.
    NeedlessWhiteout,
    /// A renamed directory whose old entries no lower layer has. Only the right lowers mend it.
    BrokenRedirect,
    /// An entry that cannot be looked up, such as a metacopy file without data, and why.
    Unusable(String),
    /// What an interrupted mount left in the work folder. [`Overlay::open`] clears it.
    Leftover,
}

/// Checks the unmounted layers of a [checked](Config::checked) configuration, and writes to none.
pub fn check(config: &Config) -> Result<Vec<Finding>> {
    let Some(upper) = &config.upper else { return Ok(Vec::new()) };
    let mut findings = check_layer(&Handle::open_root(upper)?, &ChangeSet::open(config)?)?;
    if let Some(staging) = config.work.as_deref().map(staging_folder) {
        let blame = |error: Error| error.during(format_args!("cannot read {staging:?}"));
        findings.extend(leftovers(&staging).map_err(blame)?);
    }
    Ok(findings)
}

impl Overlay {
    /// Checks the upper layer, and with `repair` removes its needless whiteouts. The merged view
    /// stays as it is. Requests wait meanwhile.
    pub fn check(&self, repair: bool) -> Result<Vec<Finding>> {
        let Ok(upper) = self.tree.upper() else { return Ok(Vec::new()) };
        if !repair {
            return check_layer(upper.root(), &self.changes()?);
        }
        self.tree.while_frozen(|reports| {
            self.change(|Writer { upper, .. }| {
                let mut findings = check_layer(upper.root(), &ChangeSet::of_tree(&self.tree)?)?;
                let mut needless =
                    findings.iter_mut().filter(|it| it.flaw == Flaw::NeedlessWhiteout);
                let removed = needless.try_for_each(|finding| {
                    remove_whiteout(upper, &finding.path).map(|()| finding.repaired = true)
                });
                removed.and(self.tree.rebind(Cause::Applied, reports)).map(|()| findings)
            })
        })
    }
}

fn check_layer(root: &Handle, changes: &ChangeSet<'_>) -> Result<Vec<Finding>> {
    let (merged, mut findings) = (changes.tree(Side::After), Vec::new());
    let mut way = Way { merged, path: PathBuf::new(), dirs: vec![(0, Some(merged.root()))] };
    visit_layer(root, |(_, name), path, real| {
        // A parent that cannot be looked up has a finding of its own.
        let Some(dir) = way.go_to(path.parent().unwrap_or(path))? else { return Ok(()) };
        let flaw = flaw_of(merged, dir, name, real)?;
        findings.extend(flaw.map(|flaw| Finding { path: path.into(), flaw, repaired: false }));
        Ok(())
    })?;
    findings.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(findings)
}

/// The merged directories down to the one that a walk is in.
struct Way<'a> {
    merged: &'a Index,
    path: PathBuf,
    /// Each with the length of its path.
    dirs: Vec<(usize, Option<Entry>)>,
}

impl Way<'_> {
    /// The parent of `path` must be on the way.
    fn go_to(&mut self, path: &Path) -> Result<Option<&Entry>> {
        if path.as_os_str() != self.path.as_os_str()
            && let Some((parent, name)) = path.parent().zip(path.file_name())
        {
            while self.dirs.pop_if(|(length, _)| *length > parent.as_os_str().len()).is_some() {}
            let above = self.dirs.last().and_then(|(_, dir)| dir.as_ref());
            let found = match above.map_or(Ok(None), |dir| self.merged.lookup(dir, name)) {
                Err(error) if error.cause().is_some() => None,
                other => other?,
            };
            self.dirs.push((path.as_os_str().len(), found.map(|(entry, _)| entry)));
            path.clone_into(&mut self.path);
        }
        Ok(self.dirs.last().and_then(|(_, dir)| dir.as_ref()))
    }
}

fn flaw_of(merged: &Index, dir: &Entry, name: &OsStr, real: &Metadata) -> Result<Option<Flaw>> {
    if is_whiteout_device(real) {
        let hidden = dir.beneath(1).map_or(Ok(None), |lower| merged.lookup(&lower, name));
        return Ok(matches!(hidden, Ok(None)).then_some(Flaw::NeedlessWhiteout));
    }
    match merged.lookup(dir, name) {
        Ok(Some((entry, _))) if entry.is_dir() && entry.beneath(1).is_none() => {
            let redirect = merged.xattr(&entry, &merged.rules().namespace.key(REDIRECT))?;
            Ok(redirect.map(|_| Flaw::BrokenRedirect))
        }
        Ok(_) => Ok(None),
        Err(error) if error.cause().is_none() => Err(error),
        Err(error) => Ok(Some(Flaw::Unusable(error.to_string()))),
    }
}

fn leftovers(staging: &Path) -> Result<Vec<Finding>> {
    let dir = match Handle::open_root(staging) {
        Err(Errno::NOENT) => return Ok(Vec::new()),
        dir => dir?,
    };
    let (mut names, mut findings) = (dir.names()?, Vec::new());
    names.sort();
    for name in names {
        // Even a clean unmount of the kernel's leaves the whiteout that all others are links to.
        if dir.metadata_of(&name)?.is_some_and(|real| !is_whiteout_device(&real)) {
            findings.push(Finding {
                path: staging.join(name),
                flaw: Flaw::Leftover,
                repaired: false,
            });
        }
    }
    Ok(findings)
}

fn remove_whiteout(upper: &Upper, path: &Path) -> Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let top = upper.root().open_dir(".".as_ref())?;
    let dir = parent.iter().try_fold(top, |dir, name| dir.open_dir(name))?;
    upper.keeping_times(&dir, || upper.remove((&dir, name), FileKind::CharDevice))
}
