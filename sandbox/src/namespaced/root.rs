//! Puts the parts of a view together, and makes the whole the root.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;
use rustix::mount::{
    MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_move, move_mount, open_tree, unmount,
};
use rustix::process::{chdir, chroot, pivot_root};

use super::stage::{Stage, Tree, is_folder};
use crate::{Backend, Sandbox, View};

/// The folder on which the view grows.
pub(super) struct Root(PathBuf);

impl Root {
    pub(super) fn assemble(sandbox: &Sandbox<'_>, stage: &mut Stage) -> Result<Self> {
        let root = Self(stage.new_folder()?);
        // Of two for one path, the later covers the earlier.
        stage.parts.sort_by_key(|(path, _)| path.components().count());
        for (path, tree) in stage.parts.drain(..) {
            root.attach_if_shown(&path, &tree)?;
        }

        let mut held = vec![Path::new("/proc")];
        if let View::Machine { folder, .. } = sandbox.view {
            held.push(folder);
        }
        stage.allowed.sort_by_key(|(path, _)| path.components().count());
        for (path, tree) in stage.allowed.drain(..) {
            let beneath = held.iter().filter(|held| held.starts_with(&path) && **held != path);
            let beneath = beneath.map(|held| Ok((held, root.tree_at(held)?)));
            let beneath = beneath.collect::<Result<Vec<_>>>()?;
            root.attach(&path, &tree).with_context(|| format!("cannot allow {path:?}"))?;
            beneath.iter().try_for_each(|(path, tree)| root.attach(path, tree))?;
        }
        Ok(root)
    }

    /// The engine leaves the run's own folders out. The kernel, an allowed path and a volume do not.
    pub(super) fn hide_own_folders(
        &self,
        sandbox: &Sandbox<'_>,
        backend: Backend,
        mut stage: Stage,
    ) -> Result<()> {
        let overlays = sandbox.view.overlays();
        let own = overlays
            .iter()
            .flat_map(|config| config.upper.iter().chain(&config.work).chain(&config.hidden));
        let shows_real_files =
            matches!((backend, sandbox.view), (Backend::Kernel(_), View::Machine { .. }));
        for path in [sandbox.scratch.path()].into_iter().chain(own.map(AsRef::as_ref)) {
            let is_shown =
                shows_real_files || sandbox.allowed.iter().any(|it| path.starts_with(it));
            for place in sandbox.in_volumes(path).into_iter().chain(is_shown.then(|| path.into())) {
                self.attach_if_shown(&place, &Tree::read_only(&stage.new_folder()?)?)?;
            }
        }
        Ok(())
    }

    /// Follows symlinks as the command will.
    pub(super) fn find(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let root = open(&self.0, flags, Mode::empty())?;
        loop {
            match openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
                // Something was renamed or mounted on the machine meanwhile.
                Err(Errno::AGAIN) => {}
                found => return found,
            }
        }
    }

    fn tree_at(&self, path: &Path) -> Result<Tree> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_EMPTY_PATH;
        let tree = self.find(path).and_then(|found| open_tree(found, "", flags));
        Ok(Tree(tree.with_context(|| format!("cannot find {path:?} in the view"))?))
    }

    pub(super) fn attach(&self, path: &Path, tree: &Tree) -> rustix::io::Result<()> {
        let flags =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        let place = self.find(path)?;
        if is_folder(&place)? != tree.is_folder()? {
            return Err(Errno::NOTDIR);
        }
        move_mount(&tree.0, "", place, "", flags)
    }

    /// An upper or an image may have nothing at `path`, or something else.
    fn attach_if_shown(&self, path: &Path, tree: &Tree) -> Result<()> {
        match self.attach(path, tree) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(()),
            attached => attached.with_context(|| format!("cannot mount {path:?} in the view")),
        }
    }

    pub(super) fn enter(self) -> rustix::io::Result<()> {
        chdir(&self.0)?;
        match pivot_root(".", ".") {
            Ok(()) => unmount(".", UnmountFlags::DETACH)?,
            // The present root is an initramfs, which can only be covered.
            Err(Errno::INVAL) => mount_move(".", "/").and_then(|()| chroot("."))?,
            Err(errno) => return Err(errno),
        }
        chdir("/")
    }
}
