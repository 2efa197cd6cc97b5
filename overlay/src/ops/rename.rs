//! Renaming. Whatever moves is first made independent of its place, in steps that programs do not
//! see; then one rename in the upper layer moves it and leaves a whiteout where one is needed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use plyfs_host::{Access, Object, Rename};
use plyfs_layer_index::markers::{OPAQUE, REDIRECT};
use plyfs_layer_index::{FileKind, Result};
use rustix::io::Errno;

use super::remove::Removal;
use crate::copy_up::{Need, Writer};
use crate::inode::{Node, NodeId};
use crate::options::DirRename;
use crate::overlay::Overlay;
use crate::tree::{Dir, Locked, Slot, Stale, check_name};

/// The kernel's default `redirect_max`.
const LONGEST_REDIRECT: usize = 256;

/// What a rename does to a file that has the new name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenameMode {
    /// Replace it.
    Replace,
    /// Fail with `EEXIST`.
    NoReplace,
    /// Give it the old name. There must be one.
    Exchange,
}

type Name<'a> = (&'a Arc<Node>, &'a OsStr);

struct Move<'a> {
    from: Name<'a>,
    to: Name<'a>,
    source: Arc<Node>,
    /// What has the new name, and takes the old one.
    swapped: Option<Arc<Node>>,
    /// What has the new name, and loses it.
    replaced: Option<Arc<Node>>,
}

impl Move<'_> {
    fn moving(&self) -> impl Iterator<Item = &Arc<Node>> {
        [&self.source].into_iter().chain(&self.swapped)
    }

    /// No directory may end up inside itself.
    fn check_ancestry(&self) -> Result<()> {
        let holds = |dir: &Arc<Node>, node: &Arc<Node>| {
            dir.is_dir() && node.lineage().any(|above| Arc::ptr_eq(&above, dir))
        };
        match holds(&self.source, self.to.0)
            || self.swapped.as_ref().is_some_and(|swapped| holds(swapped, self.from.0))
        {
            true => Err(Errno::INVAL.into()),
            false => Ok(()),
        }
    }
}

impl Overlay {
    /// Moves a name from one directory to another, or within one.
    pub fn rename(
        &self,
        from: (NodeId, &OsStr),
        to: (NodeId, &OsStr),
        mode: RenameMode,
    ) -> Result<()> {
        check_name(from.1).and(self.tree.check_new_name(to.1))?;
        let (_request, old_parent) = self.start_write(from.0)?;
        let new_parent = self.tree.inodes.get(to.0)?;
        self.change(|writer| {
            // Again whenever one of the names changed hands while the files were being copied up.
            while let Some(planned) =
                writer.plan_move((&old_parent, from.1), (&new_parent, to.1), mode)?
            {
                writer.prepare_move(&planned)?;
                let _no_other_moves =
                    planned.moving().any(|node| node.is_dir()).then(|| self.tree.lock_renames());
                planned.check_ancestry()?;
                let locked = self
                    .tree
                    .lock([&old_parent, &new_parent].into_iter().chain(&planned.replaced))?;
                if writer.try_move(&locked, &planned)? {
                    drop(locked);
                    if planned.replaced.is_none() && planned.source.kind == FileKind::File {
                        writer.upper.arrivals().note(&new_parent, to.1);
                    }
                    // A directory's listing names its parent.
                    for dir in planned.moving().filter(|node| node.is_dir() && from.0 != to.0) {
                        self.tree.report(dir, Stale::Listing);
                    }
                    break;
                }
            }
            Ok(())
        })
    }
}

impl Writer<'_> {
    /// `None` if both names are the same file's, which leaves nothing to do.
    fn plan_move<'a>(
        &self,
        from: Name<'a>,
        to: Name<'a>,
        mode: RenameMode,
    ) -> Result<Option<Move<'a>>> {
        let source = self.tree.child(from.0, from.1)?.ok_or(Errno::NOENT)?;
        let (swapped, replaced) = match (mode, self.tree.child(to.0, to.1)?) {
            (RenameMode::NoReplace, Some(_)) => return Err(Errno::EXIST.into()),
            (RenameMode::Exchange, None) => return Err(Errno::NOENT.into()),
            (_, Some(target)) if Arc::ptr_eq(&source, &target) => return Ok(None),
            (RenameMode::Exchange, target) => (target, None),
            (_, target) => (None, target),
        };
        self.check_may_lose_name(from.0, from.1, &source)?;
        match swapped.as_ref().or(replaced.as_ref()) {
            Some(target) => self.check_may_lose_name(to.0, to.1, target)?,
            None => self.tree.permit_write(to.0)?,
        }
        let planned = Move { from, to, source, swapped, replaced };
        planned.check_ancestry()?;
        if self.tree.policy.dir_rename == DirRename::Refuse
            && planned.moving().any(|node| has_lower_entries(node))
        {
            return Err(Errno::XDEV.into());
        }
        if let Some(replaced) = &planned.replaced {
            self.check_removable(replaced, Removal::of(&planned.source))?;
        }
        Ok(Some(planned))
    }

    fn prepare_move(&self, planned: &Move<'_>) -> Result<()> {
        if self.tree.policy.dir_rename == DirRename::CopySubtree {
            let merged = planned.moving().filter(|node| has_lower_entries(node));
            self.copy_up_entries(merged.cloned().collect())?;
        }
        for node in planned.moving() {
            self.copy_up(node, Need::Attributes)?;
            if !node.is_dir() {
                self.anchor_lower_data(node)?;
            } else if self.tree.policy.dir_rename == DirRename::CopySubtree {
                self.copy_up_subtree(node)?;
            }
        }
        if let Some(replaced) = &planned.replaced {
            self.prepare_removal(replaced)?;
        }
        if planned.replaced.is_some() || planned.swapped.is_some() {
            planned.moving().try_for_each(|node| self.tree.order_data(self.upper, node))?;
        }
        self.copy_up(planned.to.0, Need::Attributes)
    }

    /// Lets a metacopy file find its data under any name.
    pub(super) fn anchor_lower_data(&self, node: &Arc<Node>) -> Result<()> {
        let Some(lower) = node.visible_lower() else { return Ok(()) };
        let path = lower.path()?;
        if path.as_os_str().len() > LONGEST_REDIRECT {
            return self.copy_up(node, Need::Data);
        }
        self.upper.set_marker(
            Object::Open(&*self.tree.upper_handle(node, Access::Inspect)?),
            REDIRECT,
            path.as_os_str().as_bytes(),
        )
    }

    /// Returns false, having changed nothing, if the plan is out of date.
    fn try_move(&self, locked: &Locked<'_>, planned: &Move<'_>) -> Result<bool> {
        let Move { from, to, source, swapped, replaced } = planned;
        let (old_dir, new_dir) = (locked.dir(from.0)?, locked.dir(to.0)?);
        let (old, new) = ((old_dir.writable()?, from.1), (new_dir.writable()?, to.1));
        self.tree.replace_whiteout_file(new_dir, to.1)?;
        let slot = self.tree.find(new_dir, to.1)?;
        let target = swapped.as_ref().or(replaced.as_ref());
        if !source.is_at(from.0, from.1) || slot.node().map(Arc::as_ptr) != target.map(Arc::as_ptr)
        {
            return Ok(false);
        }
        self.mark_for_move(source, (old_dir, from.1), new_dir)?;
        if let Some(swapped) = swapped {
            self.mark_for_move(swapped, (new_dir, to.1), old_dir)?;
            self.upper.rename(old, new, Rename::Exchange)?;
            source.move_to(*from, *to)?;
            swapped.move_to(*to, *from)?;
            return Ok(true);
        }
        if matches!(slot, Slot::Empty) {
            self.recorder.stamp_new(self.tree, new_dir, to.1)?;
        }
        let mut anchor = None;
        if let Some(replaced) = replaced {
            self.recorder.stamp_removal(self.tree, replaced)?;
            if let Some(lower) = self.tree.lower_only(replaced) {
                self.recorder.keep_original(self.tree, &lower)?;
            }
            if replaced.is_dir() {
                self.empty_for_replacing(locked.dir(replaced)?)?;
            }
            anchor = self.tree.anchor_for(self.upper, replaced, new.0, new.1)?;
        }
        let needs_whiteout = self.tree.covers_lower(old_dir, from.1);
        if needs_whiteout {
            self.upper.expect_whiteout(old.0)?;
        }
        // A directory cannot replace a whiteout, so they change places.
        let swap_with_whiteout = source.is_dir() && matches!(slot, Slot::Whiteout);
        match (swap_with_whiteout, needs_whiteout) {
            (true, _) => self.upper.rename(old, new, Rename::Exchange)?,
            (false, true) => self.upper.rename_leaving_whiteout(old, new)?,
            (false, false) => self.upper.rename(old, new, Rename::Replace)?,
        }
        if let Some(replaced) = replaced {
            to.0.disown(to.1, replaced, anchor);
            self.tree.inodes.retire_number(replaced);
        }
        source.move_to(*from, *to)?;
        if swap_with_whiteout && !needs_whiteout {
            // The rename has happened, and a whiteout that hides nothing changes no view.
            if let Err(error) = self.upper.remove(old, FileKind::CharDevice) {
                tracing::warn!(
                    "cannot delete the needless whiteout {:?}: {error}",
                    from.0.path().join(from.1)
                );
            }
        }
        Ok(true)
    }

    fn empty_for_replacing(&self, dir: &Dir<'_>) -> Result<()> {
        self.tree.require_empty(dir)?;
        match self.tree.names_in_upper(dir)?.is_empty() {
            true => Ok(()),
            false => self.seal(dir),
        }
    }

    /// Gives `node` the markers under which it means the same here and in `destination`.
    fn mark_for_move(
        &self,
        node: &Arc<Node>,
        (dir, name): (&Dir<'_>, &OsStr),
        destination: &Dir<'_>,
    ) -> Result<()> {
        let object = Object::At(dir.writable()?, name);
        if node.upper_file().copied {
            self.expect_copies(destination)?;
        }
        match node.visible_lower() {
            _ if !node.is_dir() => Ok(()),
            None if destination.lower.is_some() => self.upper.set_marker(object, OPAQUE, b"y"),
            None => Ok(()),
            Some(lower) => {
                let present = self.upper.marker(object, REDIRECT)?;
                let stays = Arc::ptr_eq(dir.node, destination.node);
                match present {
                    Some(redirect) if stays || redirect.starts_with(b"/") => Ok(()),
                    None if stays => self.upper.set_marker(object, REDIRECT, name.as_bytes()),
                    _ => match lower.path()?.as_os_str().as_bytes() {
                        path if path.len() > LONGEST_REDIRECT => Err(Errno::XDEV.into()),
                        path => self.upper.set_marker(object, REDIRECT, path),
                    },
                }
            }
        }
    }
}

fn has_lower_entries(node: &Node) -> bool {
    node.is_dir() && !node.is_all_upper()
}
