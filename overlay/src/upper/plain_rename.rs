//! Renames on a filesystem that takes no flags for them, such as NFS.
//!
//! An exchange takes three steps, by way of the work folder. After each of the first two exactly one
//! of the names is vacant, and the next mount gives it the file that a crash left in the work folder.

use std::ffi::OsStr;

use plyfs_host::{At, Handle, Rename};
use plyfs_layer_index::Result;
use rustix::io::Errno;

use super::Upper;
use crate::work::{Staged, note_name};

/// Starts `#vacant:DIRECTORY:EXCHANGE:SIDE`, a symlink to one of the names in an exchange.
pub(super) const VACANT: &str = "#vacant";
/// Starts `#aside:EXCHANGE`, the file that is between its names.
const ASIDE: &str = "#aside";

impl Upper {
    /// The directories must be locked.
    pub(super) fn rename_in_steps(&self, from: At<'_>, to: At<'_>, how: Rename) -> Result<()> {
        match (how, self.metadata_of(to.0, to.1)?) {
            (Rename::NoReplace, Some(_)) => Err(Errno::EXIST.into()),
            (Rename::Exchange, None) => Err(Errno::NOENT.into()),
            (Rename::Exchange, Some(_)) => self.exchange_in_steps(from, to),
            _ => self.rename(from, to, Rename::Replace),
        }
    }

    fn exchange_in_steps(&self, from: At<'_>, to: At<'_>) -> Result<()> {
        let number = self.work.number();
        let notes = [
            self.note_entry(VACANT, from, &[number, 0])?,
            self.note_entry(VACANT, to, &[number, 1])?,
        ];
        self.sync(self.work.dir())?;
        let name = note_name(ASIDE, &[number]);
        let aside = (self.work.dir(), &*name);
        let steps = [(to, aside), (from, to), (aside, from)];
        for (done, &(old, new)) in steps.iter().enumerate() {
            if let Err(error) = self.rename(old, new, Rename::Replace) {
                let undo = |&(old, new)| self.rename(new, old, Rename::Replace);
                if steps[..done].iter().rev().try_for_each(undo).is_err() {
                    notes.into_iter().for_each(Staged::left);
                }
                return Err(error);
            }
        }
        Ok(())
    }

    pub(super) fn fill_vacancy(&self, dir: &Handle, note: &OsStr, number: u64) -> Result<()> {
        let (work, aside) = (self.work.dir(), note_name(ASIDE, &[number]));
        let name = self.noted_entry(note)?;
        if work.metadata_of(&aside)?.is_some() && self.metadata_of(dir, &name)?.is_none() {
            self.rename((work, &aside), (dir, &name), Rename::Replace)?;
            self.sync(dir)?;
        }
        Ok(())
    }
}
