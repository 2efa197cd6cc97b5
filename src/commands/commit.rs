//! `plyfs commit`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use plyfs_image_store::{Commit, Imported, Store};
use plyfs_overlay::{ChangeSet, Config, StatOverride};
use serde::{Deserialize, Serialize};

use crate::cli::{Format, OverlayArgs};
use crate::workspace::{Job, Outcome, Target, TargetArgs, for_reading};
use crate::{output, subordinate_owners};

#[derive(Args)]
#[command(
    override_usage = "plyfs commit [OPTIONS] (LAYERS | MOUNTPOINT) NAME",
    allow_missing_positional = true,
    after_help = "Examples:
  plyfs commit merged app:v2
  plyfs commit --image debian --upper changes app:v2
  plyfs commit --image debian --lower files app:v2     # lower folders are changes too

File times after $SOURCE_DATE_EPOCH are stored as that time."
)]
pub(crate) struct CommitArgs {
    #[command(flatten)]
    format: Format,
    /// What the image's history says made this layer
    #[arg(short, long, value_name = "TEXT")]
    message: Option<String>,
    #[command(flatten)]
    target: TargetArgs,
    /// What to call the new image; an image of that name is replaced
    name: String,
}

/// A commit that can be sent to a live mount's server.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Order {
    commit: Commit,
    /// Absolute. An image's own store comes first.
    store: OsString,
}

pub(crate) fn commit(args: &CommitArgs) -> Result<()> {
    let mut target = Target::find_any(&args.target)?;
    if let Target::Layers(config) = &target {
        ensure!(
            config.upper.is_some() || config.image.is_some() || !config.lowers.is_empty(),
            "name what to commit, a mountpoint or layers, and then the new image"
        );
    }
    let order = Order::new(&args.name, args.message.clone(), &args.target.layers)?;
    if let Target::Fuse(_, mountpoint) = &target {
        // Its server would wait for itself.
        keep_outside(order.store.as_ref(), mountpoint)?;
    }
    let prepared = match &mut target {
        Target::Layers(config) => read_as_written(config),
        _ => Ok(()),
    };
    let done = prepared.and_then(|()| target.run(&Job::Commit(order)));
    let Outcome::Committed(image) =
        done.with_context(|| format!("cannot commit {:?}", args.name))?
    else {
        bail!("the server answered another question")
    };
    output::print(args.format, &image, format_args!("{}\n", image.id))
}

/// Undoes what a writer without root had to do to the owners and types of files.
fn read_as_written(config: &mut Config) -> Result<()> {
    let checked = for_reading(config)?;
    for layer in checked.upper.iter().chain(&checked.lowers) {
        config.stat_override = config.stat_override.or(StatOverride::announced_by(layer)?);
    }
    subordinate_owners::translate(&checked)
}

impl Order {
    pub(crate) fn new(name: &str, message: Option<String>, layers: &OverlayArgs) -> Result<Self> {
        let mut commit = Commit::named(name)?;
        commit.created_by = message.unwrap_or(commit.created_by);
        let store = Store::open(crate::layers::configure(layers)?.store.as_deref())?;
        Ok(Self { commit, store: store.path().into() })
    }

    /// `changes` are those of `config`.
    pub(crate) fn carry_out(&self, changes: ChangeSet<'_>, config: &Config) -> Result<Imported> {
        let store = self.store_for(config)?;
        Ok(Store::open(Some(store))?.commit(changes, config.image.as_ref(), &self.commit)?)
    }

    pub(crate) fn store_for<'a>(&'a self, config: &'a Config) -> Result<&'a Path> {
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
