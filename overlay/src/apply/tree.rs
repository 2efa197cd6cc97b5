//! An upper entry with all that is beneath it.

use std::ffi::{OsStr, OsString};

use plyfs_host::{Access, At, Handle, Object, PORTABLE};
use plyfs_layer_index::markers::{OPAQUE, is_whiteout_device};
use plyfs_layer_index::{Entry, FileKind, Metadata, Result};

use super::attributes::{drop_markers, make_transparent};
use super::phases::Apply;
use crate::sys;

pub(super) struct Item {
    pub(super) name: OsString,
    pub(super) real: Metadata,
    /// With the owner, mode and type that it stands for.
    pub(super) shown: Metadata,
    pub(super) has_stored_stat: bool,
    pub(super) is_whiteout: bool,
    pub(super) is_opaque: bool,
    /// The layers under the target have its name, and must not show.
    pub(super) hides_deeper: bool,
    /// What merges into it, if it is a directory.
    pub(super) lower: Option<Entry>,
}

/// An open directory of a walk.
struct Level<T> {
    dir: Handle,
    item: Item,
    names: Vec<OsString>,
    state: T,
}

impl Apply<'_> {
    /// `lower` is the directory of `at` in the lower layers.
    pub(super) fn item(&self, (dir, name): At<'_>, lower: Option<&Entry>) -> Result<Option<Item>> {
        let Some(real) = self.upper.metadata_of(dir, name)? else { return Ok(None) };
        let mut shown = real;
        let markers = self.upper.markers(Object::At(dir, name), &mut shown)?;
        let merging = lower.filter(|_| real.is_dir() && !markers.opaque);
        let own = merging.map_or(Ok(None), |lower| self.lowers.lookup(lower, name))?;
        let own = own.map(|(entry, _)| entry).filter(Entry::is_dir);
        // macOS makes a socket only by binding one, and it means nothing without its listener.
        let is_lost_socket = PORTABLE && shown.kind == FileKind::Socket && real.kind != shown.kind;
        Ok(Some(Item {
            name: name.into(),
            real,
            shown,
            has_stored_stat: markers.stored_stat.is_some(),
            is_whiteout: is_whiteout_device(&real) || markers.whiteout || is_lost_socket,
            is_opaque: markers.opaque,
            hides_deeper: own.is_none() && self.shows_deeper(lower, name),
            lower: own,
        }))
    }

    /// Whether the layers under the target have `name`. One that cannot be read still counts.
    pub(super) fn shows_deeper(&self, lower: Option<&Entry>, name: &OsStr) -> bool {
        let deeper = lower.and_then(|lower| lower.beneath(1));
        deeper.is_some_and(|deeper| !matches!(self.lowers.lookup(&deeper, name), Ok(None)))
    }

    /// Calls `enter` for `at` and each entry beneath, with its directory and the state that it gave
    /// for that. After a directory's entries, `leave` gets its parent, itself and its own state.
    pub(super) fn walk<T>(
        &self,
        (at, lower): (At<'_>, Option<&Entry>),
        top: &T,
        mut enter: impl FnMut(&Handle, &Item, &T) -> Result<Option<T>>,
        mut leave: impl FnMut((&Handle, &Handle), &Item, T) -> Result<()>,
    ) -> Result<()> {
        let (mut open, mut next) = (Vec::<Level<T>>::new(), Some(at.1.to_owned()));
        loop {
            let (dir, lower, state) = match open.last() {
                Some(level) => (&level.dir, level.item.lower.as_ref(), &level.state),
                None => (at.0, lower, top),
            };
            if let Some(item) = next.map_or(Ok(None), |name| self.item((dir, &name), lower))?
                && let Some(state) = enter(dir, &item, state)?.filter(|_| item.real.is_dir())
            {
                let dir = self.upper.open(dir, &item.name, FileKind::Directory, Access::Inspect)?;
                open.push(Level { names: self.upper.list(&dir)?, dir, item, state });
            }
            let Some(level) = open.last_mut() else { return Ok(()) };
            next = level.names.pop();
            if let Some(Level { dir, item, state, .. }) = open.pop_if(|_| next.is_none()) {
                leave((open.last().map_or(at.0, |parent| &parent.dir), &dir), &item, state)?;
            }
        }
    }

    /// Puts on the disk what is about to move.
    pub(super) fn sync_tree(&self, place: (At<'_>, Option<&Entry>)) -> Result<()> {
        let sync = |dir: &Handle, item: &Item, (): &()| {
            if matches!(item.real.kind, FileKind::File | FileKind::Directory) {
                self.upper.sync(&self.upper.open(
                    dir,
                    &item.name,
                    item.real.kind,
                    Access::Inspect,
                )?)?;
            }
            Ok(Some(()))
        };
        if self.upper.is_durable() {
            self.walk(place, &(), sync, |_, _, ()| Ok(()))
        } else {
            Ok(())
        }
    }

    /// Takes the whiteouts and markers from what is about to move. Its top stays opaque.
    pub(super) fn strip(&self, place: (At<'_>, Option<&Entry>)) -> Result<()> {
        let upper = self.upper;
        let enter = |dir: &Handle, item: &Item, depth: &usize| {
            if item.is_whiteout {
                upper.keeping_times(dir, || upper.remove((dir, &item.name), item.real.kind))?;
            } else if !item.real.is_dir() {
                drop_markers(upper, Object::At(dir, &item.name), false)?;
            }
            Ok(Some(depth + 1))
        };
        self.walk(place, &0, enter, |(_, dir), item, depth| {
            let stays_opaque = item.is_opaque && (item.hides_deeper || depth == 1);
            drop_markers(upper, Object::Open(dir), stays_opaque)
        })
    }

    /// Makes an upper directory hide the deeper layers by itself, before what did so is removed.
    pub(super) fn keep_hiding(&self, dir: &Handle, item: &Item) -> Result<()> {
        if !item.real.is_dir() || !item.hides_deeper || item.is_opaque {
            return Ok(());
        }
        let dir = self.upper.open(dir, &item.name, FileKind::Directory, Access::Inspect)?;
        self.upper.set_marker(Object::Open(&dir), OPAQUE, b"y")?;
        self.upper.sync(&dir)
    }

    /// Empties the upper layer, once the lower one says the same.
    pub(super) fn empty_upper(&self) -> Result<()> {
        let (upper, root) = (self.upper, &**self.upper.root());
        let enter = |dir: &Handle, item: &Item, (): &()| {
            if !item.real.is_dir() {
                upper.remove((dir, &item.name), item.real.kind)?;
            } else if item.is_opaque {
                let own = upper.open(dir, &item.name, FileKind::Directory, Access::Inspect)?;
                make_transparent(upper, Object::Open(&own))?;
                upper.sync(&own)?;
            }
            Ok(Some(()))
        };
        for name in upper.list(root)? {
            self.walk(((root, &name), None), &(), enter, |(parent, _), item, ()| {
                upper.remove((parent, &item.name), FileKind::Directory)
            })?;
        }
        sys::restore_times(root, &self.sites[0].from)?;
        upper.sync(root)
    }
}
