//! A rename that leaves a whiteout, where no call does that in one step.
//!
//! The two names are exchanged, and then a whiteout takes the old one. A note in the work folder
//! lets the next mount take that second step after a crash.

use std::ffi::{OsStr, OsString};

use plyfs_host::{At, Handle, Rename};
use plyfs_layer_index::Result;

use super::Upper;
use crate::work::make_whiteout;

/// Starts `#replaced:DIRECTORY:INO`, a symlink to the name under which that file must not show.
pub(super) const REPLACED: &str = "#replaced";

impl Upper {
    pub(super) fn exchange_and_white_out(&self, from: At<'_>, to: At<'_>) -> Result<()> {
        let Some(replaced) = self.metadata_of(to.0, to.1)? else {
            self.add_whiteout(to)?;
            return self.rename(from, to, Rename::Exchange);
        };
        let whiteout = self.work.stage_whiteout()?;
        let note = self.note_entry(REPLACED, from, &[replaced.ino])?;
        self.sync(self.work.dir())?;
        self.rename(from, to, Rename::Exchange)?;
        if let Err(error) = self.replace(whiteout, from) {
            if self.rename(from, to, Rename::Exchange).is_err() {
                note.left();
            }
            return Err(error);
        }
        Ok(())
    }

    pub(super) fn finish_rename(&self, dir: &Handle, note: &OsStr, replaced: u64) -> Result<()> {
        let name = self.noted_entry(note)?;
        if self.metadata_of(dir, &name)?.is_none_or(|there| there.ino != replaced) {
            return Ok(());
        }
        // The usual names may still be taken by what the crash left.
        let staged: OsString = [OsStr::new("#whiteout"), note].into_iter().collect();
        self.work.discard(&staged)?;
        make_whiteout((self.work.dir(), &staged), self.rules.namespace)?;
        self.rename((self.work.dir(), &staged), (dir, &name), Rename::Exchange)?;
        self.sync(dir)?;
        self.work.discard(&staged)
    }
}
