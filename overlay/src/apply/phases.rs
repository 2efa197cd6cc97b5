//! Carrying out a plan, phase by phase.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use plyfs_host::{Access, Handle, Object, PORTABLE, Rename};
use plyfs_layer_index::{Device, Error, FileKind, Index, Result};
use rustix::io::Errno;

use super::attributes::make_transparent;
use super::sites::{Action, Cursor, Dirs, How, Site, path_of};
use super::temporary::{clear, hidden_name, opened_mode, retire};
use crate::changes::{ChangeSet, Survey};
use crate::copy_up::Writer;
use crate::records::{Base, REFUSED, Record, Records, Stamp, is_full, unless_full};
use crate::sys;
use crate::upper::{Upper, is_temporary};
use crate::work::make_whiteout;

/// The apply of one upper layer.
pub(super) struct Apply<'a> {
    pub(super) writer: Writer<'a>,
    pub(super) upper: &'a Upper,
    pub(super) lowers: Index,
    pub(super) target: &'a Handle,
    /// The paths of the entries that differ from the lower layers'.
    pub(super) changed: HashSet<PathBuf>,
    pub(super) survey: Survey,
    /// An earlier apply was interrupted.
    pub(super) was_applying: bool,
    pub(super) sites: Vec<Site>,
    /// The lower directories that will be deleted.
    pub(super) doomed: HashSet<(Device, u64)>,
    /// The records of the directories that get a wider mode for a while, to be put back on a failure.
    pub(super) opened: Vec<(PathBuf, Records)>,
    /// Where each hard-linked upper inode has its first copy.
    pub(super) copies: RefCell<HashMap<u64, PathBuf>>,
}

/// A site, open, with its actions taken out so that they can change.
pub(super) struct OpenSite<'a> {
    pub(super) at: usize,
    pub(super) site: &'a Site,
    pub(super) dirs: Dirs<'a>,
}

pub(super) fn carry_out(applies: &mut [Apply<'_>]) -> Result<()> {
    let added = (applies.iter_mut().try_for_each(|apply| apply.announce()))
        .and_then(|()| each(applies, Order::Down, Apply::stage))
        .and_then(|()| each(applies, Order::Down, Apply::add));
    if let Err(error) = added {
        let undone = each(applies, Order::Up, Apply::undo)
            .and_then(|()| applies.iter().try_for_each(Apply::take_back_records));
        return Err(match undone {
            Ok(()) => error.during("applied nothing"),
            Err(also) => error.during(format_args!("applied a part ({also}), so apply again")),
        });
    }
    each(applies, Order::Down, Apply::replace)
        .and_then(|()| each(applies, Order::Up, Apply::finish))
        .and_then(|()| applies.iter().try_for_each(Apply::empty_upper))
        .map_err(|error| error.during("applied a part, so apply again"))?;
    applies.iter().try_for_each(|apply| apply.writer.recorder.restart_records(apply.upper))
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Down,
    Up,
}

/// Runs `phase` at each site that changes.
fn each<'a>(
    applies: &mut [Apply<'a>],
    order: Order,
    phase: impl Fn(&Apply<'a>, &OpenSite<'_>, &mut [Action]) -> Result<()>,
) -> Result<()> {
    for apply in applies {
        let (mut cursor, count) = (Cursor::new(apply.upper, apply.target)?, apply.sites.len());
        for at in (0..count).map(|at| if order == Order::Up { count - 1 - at } else { at }) {
            let Site { actions, edits, .. } = &mut apply.sites[at];
            if actions.is_empty() && !edits.matter() && !edits.time {
                continue;
            }
            let mut actions = std::mem::take(actions);
            let outcome = (cursor.go_to(&apply.sites, at)).and_then(|dirs| {
                phase(apply, &OpenSite { at, site: &apply.sites[at], dirs }, &mut actions)
            });
            apply.sites[at].actions = actions;
            outcome.map_err(|error| {
                let folder = apply.whole(&path_of(&apply.sites, at));
                match is_full(&error) {
                    true => error.during(format_args!("{folder:?} is full, so make room there")),
                    false => error.during(format_args!("in {folder:?}")),
                }
            })?;
        }
    }
    Ok(())
}

impl Apply<'_> {
    pub(super) fn whole(&self, path: &Path) -> PathBuf {
        self.writer.lower_path().join(path).components().collect()
    }

    pub(super) fn blame(&self, error: Error, path: &Path) -> Error {
        if error.is(REFUSED) { error } else { error.during(format_args!("cannot apply {path:?}")) }
    }

    /// Records what is about to happen, so that a second run does not take it for someone's edit.
    fn announce(&mut self) -> Result<()> {
        let (mut cursor, mut widened) = (Cursor::new(self.upper, self.target)?, Vec::new());
        for (at, site) in self.sites.iter().enumerate().filter(|(_, site)| !site.actions.is_empty())
        {
            if let Some(mode) = opened_mode(&site.to) {
                let (from, to) = cursor.go_to(&self.sites, at)?;
                let stamp = |dir| Stamp::of_folder(dir, self.upper.rules());
                let made = self.upper.as_owner(&[Object::Open(from)], || stamp(from))?;
                let (real, edits) = (stamp(to)?, site.edits);
                // The wider mode becomes the base, so that the true one is a change that the view made.
                let base = Stamp { mode: real.mode | mode, ..real };
                let start = Stamp {
                    uid: if edits.user { real.uid } else { made.uid },
                    gid: if edits.group { real.gid } else { made.gid },
                    xattrs: if edits.xattrs { real.xattrs } else { made.xattrs },
                    mtime: Default::default(),
                    ..base
                };
                widened.push((path_of(&self.sites, at), base, start));
            }
        }
        unless_full(self.writer.recorder.open_log(self.upper).and_then(|log| {
            log.add(self.survey.records())?;
            if !widened.is_empty() {
                let records = ChangeSet::of_tree(self.writer.tree)?;
                let only =
                    |(path, ..): &(PathBuf, _, _)| (path.clone(), records.records().only(path));
                self.opened = widened.iter().map(only).collect();
            }
            for (path, base, start) in &widened {
                log.add([Record::Took(path, Base::Was(*base)), Record::Made(path, *start)])?;
            }
            log.add([Record::Applying(true)])?;
            self.upper.sync(log.file())
        }))
    }

    fn take_back_records(&self) -> Result<()> {
        let old = self.opened.iter().flat_map(|(path, records)| records.about(path, path));
        let records = old.chain([Record::Applying(self.was_applying)]);
        unless_full(self.writer.recorder.open_log(self.upper).and_then(|log| log.add(records)))
    }

    /// Makes each new entry ready: a copy under a temporary name, or the upper entry on the disk.
    fn stage(&self, place: &OpenSite<'_>, actions: &mut [Action]) -> Result<()> {
        let (upper, OpenSite { site, dirs: (from, to), .. }) = (self.upper, place);
        if let Some(mode) = opened_mode(&site.to).filter(|_| !actions.is_empty()) {
            to.set_permissions(mode)?;
        }
        for action in actions.iter_mut() {
            if action.how == How::Delete && is_temporary(&action.name) {
                // An interrupted apply left it, and its room may be needed.
                clear((to, &action.name))?;
                (action.there, action.is_done) = (None, true);
            }
            if matches!(action.how, How::Copy | How::Whiteout) {
                action.staged = Some(hidden_name(upper, from)?);
            }
            if action.there == Some(FileKind::Directory) {
                action.trash = Some(hidden_name(upper, from)?);
            }
        }
        if actions.iter().any(|action| action.staged.is_some() || action.trash.is_some()) {
            sys::restore_times(from, &site.from)?;
            upper.sync(from)?;
        }
        for action in actions {
            let (name, lower) = (&*action.name, site.lower.as_ref());
            if let Some(item) =
                action.is_dir.then(|| self.item((from, name), lower)).transpose()?.flatten()
            {
                self.keep_hiding(from, &item)?;
            }
            match (action.how, &action.staged) {
                (How::Move, _) => self.sync_tree(((from, name), lower)),
                (How::Whiteout, Some(staged)) => {
                    make_whiteout((to, staged), upper.rules().namespace)
                }
                (_, Some(staged)) => self.copy(place, action, staged),
                (_, None) => Ok(()),
            }
            .map_err(|error| self.blame(error, name.as_ref()))?;
        }
        Ok(())
    }

    /// A directory may have to grow for a new name. Where case is ignored, deletions must come first.
    fn add(&self, place: &OpenSite<'_>, actions: &mut [Action]) -> Result<()> {
        let mut new = actions.iter_mut().filter(|action| action.there.is_none() && !PORTABLE);
        new.try_for_each(|action| self.perform(place, action))
    }

    fn replace(&self, place: &OpenSite<'_>, actions: &mut [Action]) -> Result<()> {
        actions.sort_by_key(|action| action.how != How::Delete);
        actions.iter_mut().try_for_each(|action| self.perform(place, action))
    }

    fn perform(&self, place: &OpenSite<'_>, action: &mut Action) -> Result<()> {
        if !action.is_done {
            self.put(place, action).map_err(|error| self.blame(error, action.name.as_ref()))?;
            action.is_done = true;
        }
        Ok(())
    }

    fn put(&self, place: &OpenSite<'_>, action: &mut Action) -> Result<()> {
        let (upper, OpenSite { site, dirs: (from, to), .. }) = (self.upper, place);
        let (name, lower) = (&*action.name.clone(), site.lower.as_ref());
        if action.how == How::Move {
            self.strip(((from, name), lower))?;
        }
        let is_in_the_way = action.there.is_some() && (action.is_dir || action.how == How::Delete);
        match action
            .trash
            .as_ref()
            .map(|trash| Ok(to.rename(name, (to, trash), Rename::Replace)?))
        {
            Some(Err(error)) if is_full(&error) || error.is(Errno::XDEV) => clear((to, name))?,
            Some(moved) => moved?,
            None if is_in_the_way => clear((to, name))?,
            None => {}
        }
        let rename = |dir: &Handle, old| {
            let how = if action.there.is_some() { Rename::Replace } else { Rename::NoReplace };
            match dir.rename(old, (to, name), how) {
                // NFS takes no flags.
                Err(Errno::INVAL | Errno::NOTSUP) => dir.rename(old, (to, name), Rename::Replace),
                other => other,
            }
        };
        if action.how == How::Move {
            if action.is_dir && self.item((from, name), lower)?.is_some_and(|it| !it.hides_deeper) {
                make_transparent(upper, Object::At(from, name))?;
            }
            match upper.as_owner(&[Object::Open(from)], || Ok(rename(from, name)?)) {
                // Project quotas divide one filesystem.
                Err(error) if error.is(Errno::XDEV) => action.how = How::Copy,
                moved => return moved,
            }
            let staged = hidden_name(upper, from)?;
            action.staged = Some(staged.clone());
            upper.sync(from).and_then(|()| self.copy(place, action, &staged))?;
        }
        Ok(action.staged.as_ref().map_or(Ok(()), |staged| rename(to, staged))?)
    }

    /// Takes back what [`stage`](Self::stage) and [`add`](Self::add) did.
    fn undo(&self, place: &OpenSite<'_>, actions: &mut [Action]) -> Result<()> {
        let (upper, &OpenSite { site, dirs: dirs @ (from, to), .. }) = (self.upper, place);
        for Action { name, how, staged, trash, is_done, .. } in actions.iter() {
            match how {
                How::Move if *is_done => upper.as_owner(&[Object::Open(from)], || {
                    Ok(to.rename(name, (from, name), Rename::Replace)?)
                })?,
                How::Copy | How::Whiteout if *is_done => clear((to, name))?,
                _ => {}
            }
            staged.iter().chain(trash).try_for_each(|name| retire(upper, dirs, name))?;
        }
        if opened_mode(&site.to).is_some() && !actions.is_empty() {
            to.set_permissions(site.to.permissions)?;
        }
        Ok(sys::restore_times(from, &site.from)?)
    }

    /// Leaves the lower directory as the view shows it, and on the disk.
    fn finish(&self, place: &OpenSite<'_>, actions: &mut [Action]) -> Result<()> {
        let to = place.dirs.1;
        let readable = match to.reopen(Access::Read) {
            Err(Errno::ACCESS) => None,
            opened => Some(opened?),
        };
        actions.iter().flat_map(|action| &action.trash).try_for_each(|trash| clear((to, trash)))?;
        self.update_directory(place, !actions.is_empty())?;
        // One that may only be written, as a drop box, cannot be synced.
        readable.map_or(Ok(()), |dir| self.upper.sync(&dir))
    }
}
