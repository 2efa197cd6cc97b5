//! The changes of sealed layers: between two stacks of them, and from what they started.

use std::path::{Path, PathBuf};

use plyfs_layer_index::{Entry, FileKind, Result};
use rustix::io::Errno;

use super::bases::open;
use super::{Bases, ChangeSet, Seen, Side};
use crate::options::{Config, upper_in, work_in};
use crate::records::{Base, Record, Records, Stamp, originals};

/// A lower entry as it was at one moment, or its absence.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Basis(pub(super) Base);

/// A file as the view took it from the lowers.
#[doc(hidden)]
#[derive(Clone, PartialEq)]
pub struct Original {
    pub data: Vec<u8>,
    pub permissions: u32,
}

#[doc(hidden)]
impl ChangeSet<'static> {
    /// What differs between the lowers of `config` under two stacks of sealed layers.
    pub fn between(config: &Config, old: &[PathBuf], new: &[PathBuf]) -> Result<Self> {
        let under = |sealed: &[PathBuf]| {
            let mut config = config.writing_to("".as_ref());
            (config.upper, config.work, config.sealed) = (None, None, sealed.to_vec());
            config
        };
        let shared = old.iter().rev().zip(new.iter().rev()).take_while(|(a, b)| a == b).count();
        let (top, undone) = (new.len() - shared, old.len() - shared);
        let own = Self::open(&under(&new[..top]))?;
        let uppers = |homes: &[PathBuf]| Vec::from_iter(homes.iter().map(|home| upper_in(home)));
        own.before.exchange_sealed(&uppers(old))?;
        own.after.exchange_sealed(&uppers(new))?;
        Ok(Self { undone, ..own })
    }

    /// Adds the records and originals of the sealed layers of `config` to those of its upper.
    pub(super) fn with_sealed(mut self, config: &Config) -> Result<Self> {
        if config.sealed.is_empty() && !config.keeps_originals {
            return Ok(self);
        }
        let own = std::mem::take(&mut self.records);
        for home in config.sealed.iter().rev() {
            self.records.add_later(records_in(home)?);
        }
        self.records.add_later(own);
        let works = config.sealed.iter().map(|home| work_in(home)).chain(config.work.clone());
        self.works = works.map(|work| open(&work)).collect::<Result<_>>()?;
        Ok(self)
    }

    /// Lets the records of the layer in `home` count over all others, since they are newer.
    pub fn prefer_records_of(&mut self, home: &Path) -> Result<()> {
        self.records.overrule(records_in(home)?);
        Ok(())
    }
}

#[doc(hidden)]
impl ChangeSet<'_> {
    /// What the lowers have at `path` now.
    pub fn basis(&self, path: &Path) -> Result<Basis> {
        Ok(Basis(match self.before.resolve(path)? {
            Some((entry, now)) => Base::Was(Stamp::of(&self.before, &entry, &now)?),
            None => Base::Absent,
        }))
    }

    /// The file that the view took at `path`, if the real one has changed since and that was kept.
    pub fn original(&self, path: &Path) -> Result<Option<Original>> {
        if let Some(original) = self.originals.get(path) {
            return Ok(Some(original.clone()));
        }
        let Some(Base::Was(stamp)) =
            self.records.bases.get(path).filter(|_| !self.works.is_empty())
        else {
            return Ok(None);
        };
        if let Some((entry, now)) = self.before.resolve(path)?
            && (entry.is_sealed() || stamp.still_is(&Stamp::of(&self.before, &entry, &now)?))
        {
            return Ok(None);
        }
        let permissions = stamp.mode & 0o7777;
        Ok(self.kept_data(stamp)?.map(|data| Original { data, permissions }))
    }

    /// Makes [`original`](Self::original) give this for `path`.
    pub fn set_original(&mut self, path: PathBuf, original: Original) {
        self.originals.insert(path, original);
    }

    /// Records in `layer` that it was made from the files that the merged view has at
    /// `paths`. What the real ones have besides then counts as a later edit.
    pub fn record_as_originals(&self, layer: &Config, paths: &[PathBuf]) -> Result<()> {
        let bases = Bases::of(layer)?.ok_or(Errno::INVAL)?;
        for path in paths {
            let (entry, found) = self.after.resolve(path)?.ok_or(Errno::NOENT)?;
            let stamp = Stamp::of(&self.after, &entry, &found)?;
            originals::take(&bases.work, (&self.after, &entry), &stamp)?;
            bases.add([Record::Took(path, Base::Was(stamp))])?;
        }
        Ok(())
    }

    /// It also holds where a side has nothing at `path`.
    pub fn has_same_owner_and_xattrs(&self, path: &Path) -> Result<bool> {
        let Some((old, mut new)) = self.before.resolve(path)?.zip(self.after.resolve(path)?) else {
            return Ok(true);
        };
        (new.1.mtime, new.1.permissions) = (old.1.mtime, old.1.permissions);
        self.has_same_attributes(&Seen::new(old), &Seen::new(new))
    }

    pub(super) fn kept_data(&self, stamp: &Stamp) -> Result<Option<Vec<u8>>> {
        let works = self.works.iter().filter(|_| originals::is_wanted(stamp));
        works.filter_map(|work| originals::find(work, stamp).transpose()).next().transpose()
    }

    /// Keeps, in the topmost sealed layer, the originals that are missing and can still be had. A
    /// removal keeps none, though a new file may then take the name.
    pub fn keep_originals(&self) -> Result<()> {
        let real = self.before.restacked(None, self.before.sealed_layers())?;
        for (path, base) in &self.records.bases {
            if let (Base::Was(stamp), Some(work)) = (base, self.works.first())
                && originals::is_wanted(stamp)
                && self.metadata(Side::After, path)?.is_some_and(|new| new.kind == FileKind::File)
                && self.kept_data(stamp)?.is_none()
                && let Some((entry, _)) = real.resolve(path)?.filter(|(it, _)| !Entry::is_dir(it))
            {
                originals::take(work, (&real, &entry), stamp)?;
            }
        }
        Ok(())
    }
}

fn records_in(home: &Path) -> Result<Records> {
    Records::read(&open(&upper_in(home))?, &open(&work_in(home))?)
}
