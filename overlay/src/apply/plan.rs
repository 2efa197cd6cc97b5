//! Deciding what is to happen to each name, without changing anything.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use plyfs_host::{Access, Handle, Object, PORTABLE, Rename};
use plyfs_layer_index::{Entry, FileKind, Result};
use rustix::io::Errno;

use super::phases::Apply;
use super::sites::{Action, Dirs, How, Site};
use super::tree::Item;
use crate::changes::{ChangeSet, Step, Survey};
use crate::copy_up::Writer;
use crate::posix::SETGID;
use crate::sys::random;

/// A site whose names are being gone through.
struct Level {
    site: usize,
    from: Handle,
    to: Handle,
    /// Last first.
    names: Vec<OsString>,
    /// Whether a rename leads from the one to the other, once that was asked.
    is_near: Option<bool>,
}

impl<'a> Apply<'a> {
    pub(super) fn plan(writer: Writer<'a>, survey: Survey) -> Result<Self> {
        let changes = ChangeSet::of_tree(writer.tree)?;
        let put = |step| if let Step::Put(path, ..) = step { Some(path) } else { None };
        let mut apply = Self {
            writer,
            upper: writer.upper,
            target: writer.recorder.top_lower()?,
            lowers: writer.tree.index.restacked(None, 0)?,
            changed: changes.steps(None)?.into_iter().filter_map(put).collect(),
            was_applying: changes.records().is_applying,
            survey,
            sites: Vec::new(),
            doomed: HashSet::new(),
            opened: Vec::new(),
            copies: Default::default(),
        };
        apply.find_sites()?;
        apply.check_names()?;
        Ok(apply)
    }

    fn find_sites(&mut self) -> Result<()> {
        let (from, to) = (self.upper.root().duplicate()?, self.target.duplicate()?);
        let (mut path, mut copies_links) = (PathBuf::new(), false);
        let mut open = vec![self.open_site(&path, (0, 0), (from, to), Some(self.lowers.root()))?];
        while let Some(level) = open.last_mut() {
            let Some(name) = level.names.pop() else {
                self.check_site(&self.sites[level.site], &level.to, &path)?;
                open.pop();
                path.pop();
                continue;
            };
            path.push(&name);
            let below = self.plan_name(level, &name, &path, &mut copies_links);
            match below.map_err(|error| self.blame(error, &path))? {
                Some(below) => open.push(below),
                None => _ = path.pop(),
            }
        }
        // The names of one file stay together only if all go the same way.
        let actions = self.sites.iter_mut().flat_map(|site| &mut site.actions);
        for action in actions.filter(|action| copies_links && action.how == How::Move) {
            action.how = How::Copy;
        }
        Ok(())
    }

    fn open_site(
        &mut self,
        path: &std::path::Path,
        (parent, depth): (usize, usize),
        (from, to): (Handle, Handle),
        lower: Option<Entry>,
    ) -> Result<Level> {
        let (real, there) = (self.upper.metadata(&from)?, to.metadata()?);
        let (mut shown, edits) = (real, self.survey.edits.remove(path).unwrap_or_default());
        self.upper.markers(Object::Open(&from), &mut shown)?;
        let handed_on = (shown.permissions & SETGID != 0).then_some(shown.gid);
        let lacks_group = there.permissions & SETGID != 0 && handed_on != Some(there.gid);
        let wrong_group = (lacks_group && !edits.group && !edits.mode)
            .then(|| handed_on.unwrap_or(self.upper.identity().1));
        let name = path.file_name().unwrap_or_default().into();
        let actions = Vec::new();
        self.sites.push(Site {
            parent,
            depth,
            name,
            from: real,
            to: there,
            lower,
            edits,
            wrong_group,
            actions,
        });
        let mut names = self.upper.list(&from)?;
        names.sort_unstable_by(|a, b| b.cmp(a));
        Ok(Level { site: self.sites.len() - 1, from, to, names, is_near: None })
    }

    /// Returns the level to go on with, for a directory that both layers have.
    fn plan_name(
        &mut self,
        level: &mut Level,
        name: &OsStr,
        path: &std::path::Path,
        copies_links: &mut bool,
    ) -> Result<Option<Level>> {
        let site = &self.sites[level.site];
        let Some(item) = self.item((&level.from, name), site.lower.as_ref())? else {
            return Ok(None);
        };
        let there = level.to.metadata_of(name)?;
        let is_dir = item.real.is_dir();
        if let Some(there) = &there {
            self.refuse_if_own(there, path)?;
        }
        if is_dir && !item.is_opaque && there.is_some_and(|there| there.is_dir()) {
            let from = self.upper.open(&level.from, name, FileKind::Directory, Access::Inspect)?;
            let (place, to) = ((level.site, site.depth + 1), level.to.open_dir(name)?);
            return self.open_site(path, place, (from, to), item.lower).map(Some);
        }
        let how = match item.is_whiteout {
            true if item.hides_deeper => How::Whiteout,
            true if there.is_some() => How::Delete,
            false if is_dir || self.changed.contains(path) => {
                let is_near = match level.is_near {
                    Some(known) => known,
                    None => *level.is_near.insert(is_near((&level.from, &level.to))?),
                };
                let regroups = there.is_none() && site.wrong_group.is_some();
                let place = ((&level.from, name), site.lower.as_ref());
                match is_near.then(|| self.inspect_tree(place)).transpose()? {
                    Some((true, _)) if !regroups && can_move(&item) => How::Move,
                    found => {
                        *copies_links |= found.is_some_and(|(_, has_links)| has_links);
                        How::Copy
                    }
                }
            }
            _ => return Ok(None),
        };
        if let Some(there) = &there {
            let doomed = self.check_removal((&level.to, name), (&site.to, there), path)?;
            self.doomed.extend(doomed);
        }
        let (name, there) = (name.into(), there.map(|there| there.kind));
        let action = Action { name, how, there, is_dir, staged: None, trash: None, is_done: false };
        self.sites[level.site].actions.push(action);
        Ok(None)
    }

    /// Whether a tree is real as it is, but for its markers, and whether it holds hard links.
    fn inspect_tree(&self, place: ((&Handle, &OsStr), Option<&Entry>)) -> Result<(bool, bool)> {
        let (mut is_plain, mut has_links) = (true, false);
        let enter = |_: &Handle, item: &Item, (): &()| {
            is_plain &= !(item.has_stored_stat || item.is_whiteout && item.hides_deeper);
            has_links |= !item.is_whiteout && item.real.is_hard_linked();
            Ok(Some(()))
        };
        self.walk(place, &(), enter, |_, _, ()| Ok(()))?;
        Ok((is_plain, has_links))
    }
}

/// A directory moves only if it may be written, and a portable one may hold escaped names.
fn can_move(item: &Item) -> bool {
    !item.real.is_dir() || !PORTABLE && item.real.permissions & 0o700 == 0o700
}

fn is_near((from, to): Dirs<'_>) -> Result<bool> {
    if from.metadata()?.filesystem != to.metadata()?.filesystem {
        return Ok(false);
    }
    // Linux compares the mounts before it looks for the name.
    let missing = OsString::from(format!("{:x}", random()));
    Ok(from.rename(&missing, (to, &missing), Rename::Replace) != Err(Errno::XDEV))
}
