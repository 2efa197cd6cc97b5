//! What can be asked of an overlay. A live mount's server runs the same code as the command does.

use anyhow::{Result, anyhow, bail, ensure};
use plyfs_image_store::Imported;
use plyfs_overlay::{ChangeSet, Config, Finding, Overlay};
use plyfs_workspace::{
    CommitRequest, Held, Listing, Problem, Review, Selection, Shown, is_denied, partial, plainly,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    Review(Review),
    Apply {
        dry_run: bool,
        #[serde(default)]
        force: bool,
    },
    /// Apart from `Apply`, so that a server that knows of no paths refuses it.
    ApplyOnly {
        paths: Selection,
        force: bool,
    },
    Discard(Selection),
    Refresh,
    Commit(CommitRequest),
    Check {
        repair: bool,
    },
}

/// Complete before it is sent, so that a client that stalls holds up no writer.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Changes(Listing),
    Shown(Shown),
    Problems(Vec<Problem>),
    Committed(Imported),
    Done,
}

impl From<Vec<Finding>> for Outcome {
    fn from(findings: Vec<Finding>) -> Self {
        Self::Problems(findings.into_iter().map(Into::into).collect())
    }
}

impl Job {
    /// Whether it writes to the layers, and so needs them for itself.
    pub(crate) fn writes(&self) -> bool {
        matches!(
            self,
            Self::Apply { dry_run: false, .. }
                | Self::ApplyOnly { .. }
                | Self::Discard(_)
                | Self::Check { repair: true }
        )
    }

    /// Runs in the server of a live mount.
    pub(crate) fn run(&self, overlay: &Overlay, config: &Config) -> Result<Outcome> {
        self.run_on(overlay, config).map_err(|error| match is_denied(&error) {
            true => anyhow!("{error:#}; let its owner read it, or unmount and name the layers"),
            false => error,
        })
    }

    /// Runs on `overlay`, which was opened with `config`.
    pub(crate) fn run_on(&self, overlay: &Overlay, config: &Config) -> Result<Outcome> {
        self.suits(config)?;
        let held = Held::alone(config);
        match self {
            Self::ApplyOnly { .. } | Self::Discard(_) => self.run_on_paths(&held, &[overlay]),
            Self::Apply { dry_run: false, force } => {
                partial::finish_interrupted(&held, *force)?;
                Ok(Outcome::Changes(overlay.apply_with(*force).map_err(plainly)?.into()))
            }
            Self::Refresh => Ok(overlay.refresh().map(|()| Outcome::Done)?),
            Self::Check { repair } => Ok(overlay.check(*repair)?.into()),
            _ => self.read(overlay.changes()?, config),
        }
    }

    /// Applies or discards chosen paths. `overlays` are those of the layers of `held`.
    pub(crate) fn run_on_paths(&self, held: &Held, overlays: &[&Overlay]) -> Result<Outcome> {
        Ok(Outcome::Changes(match self {
            Self::ApplyOnly { paths, force } => partial::apply(held, overlays, paths, *force)?,
            Self::Discard(paths) => partial::discard(held, overlays, paths)?,
            _ => bail!("this job takes no paths"),
        }))
    }

    /// Runs a job that does not write, on layers that someone else may have mounted.
    pub(crate) fn run_unlocked(&self, config: &Config) -> Result<Outcome> {
        self.suits(config)?;
        match self {
            Self::Check { .. } => Ok(plyfs_overlay::check(config)?.into()),
            _ => self.read(ChangeSet::open(config)?, config),
        }
    }

    fn read(&self, changes: ChangeSet<'_>, config: &Config) -> Result<Outcome> {
        Ok(match self {
            Self::Review(review) => {
                let folder = Held::alone(config).folder;
                Outcome::Shown(review.show([(changes, &*folder)], &folder)?)
            }
            Self::Commit(order) => Outcome::Committed(order.carry_out(changes, config)?),
            _ => Outcome::Changes(changes.list()?.into()),
        })
    }

    pub(crate) fn suits(&self, config: &Config) -> Result<()> {
        if let Self::Discard(_) = self {
            ensure!(
                config.upper.is_some(),
                "it has no upper layer, so there is nothing to discard"
            );
            ensure!(!config.flags.read_only, "it is read-only; leave out -o ro");
        }
        if let Self::Apply { .. } | Self::ApplyOnly { .. } = self {
            ensure!(config.upper.is_some(), "it has no upper layer, so there is nothing to apply");
            ensure!(!config.flags.read_only, "it is read-only; leave out -o ro");
            ensure!(
                !config.lowers.is_empty(),
                "an image cannot change; use `plyfs commit`, or add a --lower folder to apply to"
            );
        }
        Ok(())
    }
}
