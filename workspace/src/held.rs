//! The changes that one folder's overlay holds, with those that `run` held outside that folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use plyfs_kernel_overlay::refuse_if_mounted;
use plyfs_overlay::{ChangeSet, Config, Overlay};
use rustix::fs::Mode;

use crate::layers::{Created, for_reading};
use crate::{Listing, Review, Shown, as_owner, keep};

/// Its user must have no threads, since it may have to enter a user namespace.
pub struct Held {
    /// Changes in here are listed by relative paths, and all others by absolute ones.
    pub folder: PathBuf,
    /// Checked configurations.
    pub layers: Vec<Config>,
}

impl Held {
    /// The changes of the checked `config`, whatever `run` has held beside them.
    pub fn alone(config: &Config) -> Self {
        let folder = config.lowers.first().cloned().unwrap_or_default();
        Self { folder, layers: vec![config.clone()] }
    }

    /// The changes of the checked `config`, and of its outside layer if there is one.
    pub fn of(config: &Config) -> Result<Self> {
        let mut held = Self::alone(config);
        if let Some(outside) = config.outside()
            && let Some(upper) = &outside.upper
            && upper.try_exists().with_context(|| format!("cannot reach {upper:?}"))?
        {
            held.layers.push(for_reading(&outside)?);
        }
        Ok(held)
    }

    /// With the options that each upper needs, for layers that someone else has written.
    pub fn as_written(&self) -> Result<Self> {
        let read = |layer: &Config| as_owner(|| Ok(layer.as_written()?));
        let layers = self.layers.iter().map(read).collect::<Result<_>>()?;
        Ok(Self { folder: self.folder.clone(), layers })
    }

    pub fn list(&self) -> Result<Listing> {
        Ok(self.review(&Review::default())?.changes)
    }

    pub fn review(&self, review: &Review) -> Result<Shown> {
        as_owner(|| {
            let sets = self.layers.iter().map(|it| Ok((ChangeSet::open(it)?, self.root_of(it))));
            review.show(sets.collect::<Result<Vec<_>>>()?, &self.folder)
        })
    }

    /// Applies all layers or none. `force` overrides conflicts.
    pub fn apply(&self, force: bool) -> Result<Listing> {
        let apply =
            |overlays| Overlay::apply_together(overlays, &self.folder, force).map_err(plainly);
        let applied = self.with_overlays(apply);
        let mut listing = Listing::default();
        for (changes, layer) in applied?.into_iter().zip(&self.layers) {
            listing.add(changes, self.root_of(layer), &self.folder);
        }
        Ok(listing)
    }

    /// Opens the layers for `work`, which has them to itself.
    pub fn with_overlays<T>(&self, work: impl Fn(Vec<Overlay>) -> Result<T>) -> Result<T> {
        // The engine gives each file its mode itself.
        let umask = rustix::process::umask(Mode::empty());
        let outcome =
            as_owner(|| work(self.layers.iter().map(|it| open(it, umask)).collect::<Result<_>>()?));
        rustix::process::umask(umask);
        outcome
    }

    /// Moves the changes of the only layer, which lies over `/`, to where the checked `config` has
    /// them. Its upper must be missing or empty.
    pub(crate) fn keep_as(&self, config: &Config) -> Result<()> {
        ensure!(self.layers.len() == 1, "only the changes of one layer can be moved");
        as_owner(|| keep::split(&self.layers[0], config))
    }

    pub(crate) fn root_of<'a>(&'a self, layer: &'a Config) -> &'a Path {
        layer.lowers.first().unwrap_or(&self.folder)
    }
}

fn open(layer: &Config, umask: Mode) -> Result<Overlay> {
    refuse_if_mounted(layer)?;
    let engines = rustix::process::umask(umask);
    let created = Created::missing_work(layer);
    rustix::process::umask(engines);
    let (created, overlay) = (created?, Overlay::open(layer)?);
    created.keep();
    Ok(overlay)
}

/// A refusal to apply has an errno only because every error does.
pub fn plainly(error: plyfs_overlay::Error) -> anyhow::Error {
    match error.cause().filter(|_| error.is(rustix::io::Errno::CANCELED)) {
        Some(cause) => anyhow!("{cause}"),
        None => error.into(),
    }
}
