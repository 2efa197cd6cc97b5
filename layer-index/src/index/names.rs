//! Finding and listing the names of a merged directory.

use std::ffi::{OsStr, OsString};
use std::path::{Component, Path};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use plyfs_host::{Identities, is_plain_name};
use rustix::io::Errno;

use super::search::Search;
use super::{Index, Usage};
use crate::markers::oci;
use crate::tree::{Dir, Entry, Form, Listing, Unsorted};
use crate::{Metadata, Result};

impl Index {
    /// What `dir` has under `name`.
    pub fn lookup(&self, dir: &Entry, name: &OsStr) -> Result<Option<(Entry, Metadata)>> {
        if !is_plain_name(name) {
            return Err(Errno::INVAL.into());
        }
        let dir = as_dir(dir)?;
        if self.rules.oci_whiteouts && oci::is_marker(name) {
            return Ok(None);
        }
        if self.usage == Usage::Live {
            return Search::new(self, dir, name).run();
        }
        if let Some(found) = self.ahead.take(dir, name) {
            return Ok(Some(found));
        }
        let found = Search::new(self, dir, name).run()?;
        if let Some((Entry(Form::Dir(child)), metadata)) = &found {
            self.ahead.note_miss(dir, child, metadata);
        }
        Ok(found)
    }

    /// What the tree has at `path`. Symlinks are not followed, and `..` is refused.
    pub fn resolve(&self, path: &Path) -> Result<Option<(Entry, Metadata)>> {
        let mut found = (self.root(), self.metadata(&self.root())?);
        for name in
            path.components().filter(|name| !matches!(name, Component::RootDir | Component::CurDir))
        {
            if !found.0.is_dir() {
                return Ok(None);
            }
            match self.lookup(&found.0, name.as_os_str())? {
                Some(child) => found = child,
                None => return Ok(None),
            }
        }
        Ok(Some(found))
    }

    /// The names that any layer has in `dir`, sorted, from position `start` on, each with its
    /// position. A name may be a whiteout, for which [`lookup`](Self::lookup) finds nothing.
    pub fn names<'a>(
        &self,
        dir: &'a Entry,
        start: u32,
    ) -> Result<impl Iterator<Item = (u32, &'a OsStr)> + use<'a>> {
        let dir = as_dir(dir)?;
        dir.is_enumerated.store(true, Relaxed);
        Ok(self.listing(dir)?.ok_or(Errno::ACCESS)?.names_from(start))
    }

    /// Whether [`names`](Self::names) yields `name`.
    pub fn lists(&self, dir: &Entry, name: &OsStr) -> Result<bool> {
        let listing = self.listing(as_dir(dir)?)?.ok_or(Errno::ACCESS)?;
        Ok(listing.positions(name).next().is_some())
    }

    /// The names that the first `layers` have in `dir`, in no order and perhaps repeated.
    #[doc(hidden)]
    pub fn names_in_top(&self, dir: &Entry, layers: usize) -> Result<Vec<OsString>> {
        let mut names = Vec::new();
        for part in as_dir(dir)?.parts.iter().take_while(|part| part.layer < layers) {
            part.list(&self.descriptors, |name, _| names.push(name.into()))?;
        }
        Ok(names)
    }

    /// The topmost layer's own attributes for `name`, even where [`lookup`](Self::lookup) refuses it.
    #[doc(hidden)]
    pub fn peek(&self, dir: &Entry, name: &OsStr) -> Result<Option<Metadata>> {
        let parts = as_dir(dir)?.parts.iter().filter(|part| part.covered().is_none());
        let mut found =
            parts.filter_map(|part| part.metadata_of(name, &self.descriptors).transpose());
        found.next().transpose()
    }

    /// Whether `name` in `dir` shows something that is mounted there.
    pub fn is_mount_root(&self, dir: &Entry, name: &OsStr) -> Result<bool> {
        for part in as_dir(dir)?.parts.iter().filter(|part| part.crosses_mounts) {
            if part.handle(&self.descriptors)?.is_mount_root(name)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What the listings of `dir` say of each name, which needs no right to search it.
    #[doc(hidden)]
    pub fn identities(&self, dir: &Entry) -> Result<Identities> {
        let mut all = Identities::new();
        for part in as_dir(dir)?.parts.iter().rev().filter(|part| part.covered().is_none()) {
            all.extend(part.identities(&self.descriptors)?);
        }
        Ok(all)
    }

    pub(crate) fn prefers_probing(&self, dir: &Dir) -> bool {
        // A live folder may be huge, and its listing is soon out of date.
        self.usage == Usage::Live && dir.parts.len() == 1
            || dir.listing.get().is_none()
                && (self.usage == Usage::Probing
                    || self.usage == Usage::Live && dir.parts[0].sealed.is_some()
                    || matches!(&*dir.parts, [only] if only.is_in_image()))
    }

    /// Merges `dir` on first use. `None` if one of its parts may not be listed.
    pub(crate) fn listing<'a>(&self, dir: &'a Dir) -> Result<Option<&'a Listing>> {
        if let Some(listing) = dir.listing.get() {
            return Ok(listing.as_ref());
        }
        let mut listing = Unsorted::default();
        let listed = (dir.parts.iter().enumerate()).try_for_each(|(number, part)| {
            part.list(&self.descriptors, |name, is_dir| listing.add(name, is_dir, number))
        });
        let listing = match listed {
            Ok(()) => Some(listing.sorted()?),
            Err(error) if error.is(Errno::ACCESS) => None,
            Err(error) => return Err(error),
        };
        Ok(dir.listing.get_or_init(|| listing).as_ref())
    }
}

fn as_dir(entry: &Entry) -> Result<&Arc<Dir>> {
    match &entry.0 {
        Form::Dir(dir) => Ok(dir),
        _ => Err(Errno::NOTDIR.into()),
    }
}
