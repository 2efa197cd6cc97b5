//! Storing an overlay's changes as one more layer of its image.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use plyfs_erofs::Touch;
use plyfs_layer_index::{ImageFiles, Timestamp};
use plyfs_overlay::{ChangeSet, Side, Step};
use serde_json::json;

use crate::error::refuse;
use crate::layer::Packer;
use crate::oci::Config;
use crate::store::catalog;
use crate::{Imported, Instruction, Platform, Store};

/// The end of the year 9999, after which an image cannot state a time.
const LAST_SECOND: i64 = 253_402_300_799;

const CREATED_BY: &str = "plyfs commit";

/// What to record with a new layer.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Commit {
    /// The new image's name. An image of that name is replaced.
    pub name: String,
    /// What the image's history says made the layer.
    pub created_by: String,
    /// Later file times are stored as this one, in seconds since 1970, and it dates the image.
    /// Without it the newest change does, so the same changes always give the same image.
    pub source_date_epoch: Option<i64>,
    /// What to change in the configuration, in order. With any, no empty layer is added.
    #[serde(default)]
    pub instructions: Vec<Instruction>,
}

impl Commit {
    /// Checks `name`, and reads `SOURCE_DATE_EPOCH` from the environment.
    pub fn named(name: &str) -> io::Result<Self> {
        let name = catalog::canonical(name)?.into();
        let text = std::env::var_os("SOURCE_DATE_EPOCH").filter(|text| !text.is_empty());
        let epoch = text.map(|text| {
            let seconds = text.to_str().and_then(|text| text.parse().ok());
            seconds.filter(|seconds| (0..=LAST_SECOND).contains(seconds)).ok_or_else(|| {
                refuse(format_args!(
                    "SOURCE_DATE_EPOCH is {text:?}; give seconds since 1970, as `date +%s` does"
                ))
            })
        });
        let (created_by, source_date_epoch) = (CREATED_BY.into(), epoch.transpose()?);
        Ok(Self { name, created_by, source_date_epoch, instructions: Vec::new() })
    }
}

impl Store {
    /// Stores all that an overlay has above its image `base`, lower folders included, as one new
    /// layer on that image. If that fails, the store stays as it was.
    ///
    /// ```no_run
    /// # use plyfs_image_store::{Commit, Store};
    /// # fn step(store: &Store, config: &plyfs_overlay::Config) -> std::io::Result<()> {
    /// let changes = plyfs_overlay::ChangeSet::open(config)?;
    /// let image = store.commit(changes, config.image.as_ref(), &Commit::named("app:v2")?)?;
    /// println!("{}", image.id);
    /// # Ok(()) }
    /// ```
    pub fn commit(
        &self,
        changes: ChangeSet<'_>,
        base: Option<&ImageFiles>,
        commit: &Commit,
    ) -> io::Result<Imported> {
        let finished = base.map(Self::finished).transpose()?;
        let (base, mut staging) = (finished.as_ref(), self.stage(&commit.name)?);
        let mut config = match base {
            Some(base) => Config::parse(base.configuration.to_vec())?,
            None => Config::empty(&Platform::native())?,
        };
        let latest = commit.source_date_epoch.map(|seconds| Timestamp { seconds, nanoseconds: 0 });
        let changes = changes.with_folders()?;
        let (tree, mut steps) = (changes.tree(Side::After), changes.steps(latest)?);
        if base.is_some() {
            // The upper folder's own attributes are an accident of how it was made.
            steps.retain(|step| !matches!(step, Step::Put(path, ..) if path == Path::new("")));
        }
        let times = steps.iter().filter_map(|step| match step {
            Step::Put(.., metadata) => Some(metadata.mtime.seconds),
            Step::Delete(_) => None,
        });
        let mut step = json!({});
        if let Some(seconds) = commit.source_date_epoch.or(times.max()) {
            step["created"] = rfc_3339(seconds).into();
        }
        staging.commit =
            base.map(|base| (base.index.clone(), steps.iter().map(touch_of).collect()));
        let mut new = Vec::new();
        if !steps.is_empty() || commit.instructions.is_empty() {
            let layer = staging.ingest_written(|out| {
                let mut packer = Packer::new(tree, out, latest);
                steps.into_iter().try_for_each(|step| match step {
                    Step::Put(path, entry, metadata) => packer.add(&path, &entry, metadata),
                    Step::Delete(path) => packer.delete(&path),
                })?;
                packer.finish()
            })?;
            let mut step = step.clone();
            step["created_by"] = commit.created_by.clone().into();
            config = config.with_layer(layer.diff_id, step)?;
            new.push(layer);
        } else if commit.created_by != CREATED_BY {
            step["comment"] = commit.created_by.clone().into();
        }
        for instruction in &commit.instructions {
            config = config.with_change(instruction, step.clone())?;
        }
        staging.publish(&config, new)
    }
}

fn touch_of(step: &Step) -> (PathBuf, Touch) {
    match step {
        Step::Put(path, _, metadata) if metadata.is_dir() => (path.clone(), Touch::Enter),
        Step::Put(path, ..) | Step::Delete(path) => (path.clone(), Touch::Replace),
    }
}

fn rfc_3339(seconds: i64) -> String {
    let since = Duration::from_secs(seconds.clamp(0, LAST_SECOND) as u64);
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since).to_string()
}

#[test]
fn dates_stay_within_what_an_image_can_state() {
    assert_eq!([-1, i64::MAX].map(rfc_3339), ["1970-01-01T00:00:00Z", "9999-12-31T23:59:59Z"]);
}
