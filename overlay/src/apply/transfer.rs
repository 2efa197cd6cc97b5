//! Copying an upper entry, with all beneath it, into the lower folder.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use plyfs_host::{Access, At, Contents, Handle, Object};
use plyfs_layer_index::markers::OPAQUE;
use plyfs_layer_index::{Error, FileKind, Result};
use rustix::io::Errno;

use super::attributes::Inherited;
use super::phases::{Apply, OpenSite};
use super::sites::{Action, path_of};
use super::tree::Item;
use crate::upper::copy_data;
use crate::work::{Shape, make, make_whiteout};

impl Apply<'_> {
    /// The copy gets the name `staged`. A stand-in becomes what it stands for.
    pub(super) fn copy(&self, place: &OpenSite<'_>, action: &Action, staged: &OsStr) -> Result<()> {
        let (upper, OpenSite { site, dirs: (from, to), .. }) = (self.upper, place);
        let old = action.there.map_or(Ok(None), |_| to.metadata_of(&action.name))?;
        let wrong_group = site.wrong_group.filter(|_| old.is_none());
        let inherited = |is_top: bool| Inherited { wrong_group, old: old.filter(|_| is_top) };
        // From the site to the directory that is being filled.
        let path = std::cell::RefCell::new(PathBuf::new());
        let enter = |dir: &Handle, item: &Item, parent: &Option<Handle>| {
            let at = parent.as_ref().map_or((*to, staged), |parent| (parent, &item.name));
            if item.is_whiteout {
                let whiteout = || make_whiteout(at, upper.rules().namespace);
                return item.hides_deeper.then(whiteout).transpose().map(|_| None);
            }
            if item.real.is_dir() {
                let copy = make(at, Shape::plain(FileKind::Directory), 0o700)?;
                if item.hides_deeper {
                    upper.set_marker(Object::Open(&copy), OPAQUE, b"y")?;
                }
                path.borrow_mut().push(at.1);
                return Ok(Some(Some(copy)));
            }
            let is_linked = item.real.is_hard_linked();
            if !is_linked || !self.link_to_copy(item, at)? {
                self.copy_file(dir, item, at, inherited(parent.is_none()))?;
                if is_linked {
                    let whole = path_of(&self.sites, place.at).join(&*path.borrow()).join(at.1);
                    self.copies.borrow_mut().insert(item.real.ino, whole);
                }
            }
            Ok(None)
        };
        let source = ((*from, &*action.name), site.lower.as_ref());
        self.walk(source, &None, enter, |(_, dir), item, copy| {
            let copy = copy.ok_or(Errno::NOTDIR)?;
            path.borrow_mut().pop();
            let is_top = path.borrow().as_os_str().is_empty();
            self.give_attributes((dir, item), &copy, inherited(is_top))?;
            upper.sync(&copy)
        })
    }

    fn copy_file(&self, dir: &Handle, item: &Item, at: At<'_>, inherited: Inherited) -> Result<()> {
        let (upper, kind) = (self.upper, item.shown.kind);
        let file = upper.open(dir, &item.name, item.real.kind, Access::Inspect)?;
        let target = (kind == FileKind::Symlink).then(|| file.link_target()).transpose()?;
        let shape =
            Shape { kind, rdev: item.shown.rdev, target: target.as_deref().unwrap_or_default() };
        let copy = make(at, shape, 0o600).map_err(|error| match kind {
            FileKind::CharDevice | FileKind::BlockDevice if error.is(Errno::PERM) => {
                let why = format!(
                    "only root can make the device {:?}; delete it, or use commit",
                    item.name
                );
                Error::because(Errno::PERM, why)
            }
            _ => error,
        })?;
        if kind == FileKind::File {
            copy_data(
                &Contents::whole(upper.reopen(&file, Access::Read)?.into()),
                &copy,
                u64::MAX,
            )?;
        }
        self.give_attributes((&file, item), &copy, inherited)?;
        if kind == FileKind::File { upper.sync(&copy) } else { Ok(()) }
    }

    /// Returns whether another name of `item` was copied to where a link can reach.
    fn link_to_copy(&self, item: &Item, at: At<'_>) -> Result<bool> {
        let copies = self.copies.borrow();
        let Some(first) = copies.get(&item.real.ino) else { return Ok(false) };
        match self.open_copy(first).and_then(|first| first.link(at)) {
            // The name is gone if that copy was made late, and is in its place by now.
            Err(Errno::XDEV | Errno::NOENT) => Ok(false),
            linked => Ok(linked.map(|()| true)?),
        }
    }

    fn open_copy(&self, path: &Path) -> rustix::io::Result<Handle> {
        path.iter().try_fold(self.target.duplicate()?, |dir, name| dir.open(name, Access::Inspect))
    }
}
