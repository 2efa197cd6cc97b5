//! Storing changes as a layer of an image, with the owners that their writer meant.

mod subordinate_owners;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plyfs_image_store::{Commit, Imported, Instruction, Store};
use plyfs_overlay::{ChangeSet, Config, StatOverride};
use serde::{Deserialize, Serialize};

use crate::layers::for_reading;

/// A commit that can be sent to a live mount's server.
#[derive(Clone, Serialize, Deserialize)]
pub struct CommitRequest {
    commit: Commit,
    /// Absolute. An image's own store comes first.
    store: OsString,
}

impl CommitRequest {
    pub fn new(name: &str, message: Option<String>, store: Option<&Path>) -> Result<Self> {
        let mut commit = Commit::named(name)?;
        commit.created_by = message.unwrap_or(commit.created_by);
        let store = Store::open(store)?;
        Ok(Self { commit, store: store.path().into() })
    }

    #[must_use]
    pub fn with_instructions(mut self, instructions: Vec<Instruction>) -> Self {
        self.commit.instructions = instructions;
        self
    }

    /// `changes` are those of `config`.
    pub fn carry_out(&self, changes: ChangeSet<'_>, config: &Config) -> Result<Imported> {
        let store = self.store_for(config)?;
        Ok(Store::open(Some(store))?.commit(changes, config.image.as_ref(), &self.commit)?)
    }

    /// Refuses a store in the mount that is to be committed, whose server would wait for itself.
    pub fn refuse_store_in(&self, mountpoint: &Path) -> Result<()> {
        keep_outside(self.store.as_ref(), mountpoint)
    }

    pub fn store_for<'a>(&'a self, config: &'a Config) -> Result<&'a Path> {
        let of_image = config.image.as_ref().and_then(|image| image.blobs.parent());
        let store = of_image.unwrap_or(self.store.as_ref());
        config
            .lowers
            .iter()
            .chain(&config.upper)
            .try_for_each(|layer| keep_outside(store, layer))?;
        Ok(store)
    }
}

/// Undoes what a writer without root had to do to the owners and types of files.
pub fn read_as_written(config: &mut Config) -> Result<()> {
    let checked = for_reading(config)?;
    for layer in checked.upper.iter().chain(&checked.lowers) {
        config.stat_override = config.stat_override.or(StatOverride::announced_by(layer)?);
    }
    subordinate_owners::translate(&checked)
}

fn keep_outside(store: &Path, folder: &Path) -> Result<()> {
    let mut ancestors = store.ancestors().map(Path::canonicalize);
    let real =
        ancestors.find(|real| !real.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound));
    let real = real.transpose().with_context(|| format!("cannot reach the store {store:?}"))?;
    ensure!(
        !real.is_some_and(|real| real.starts_with(folder)),
        "the store {store:?} is inside {folder:?}, which is to be stored; give another --store"
    );
    Ok(())
}
