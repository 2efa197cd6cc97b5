//! From LAYERS on the command line to folders that a backend can mount.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plyfs_image_store::{Image, Store};
use plyfs_overlay::Config;

use crate::cli::OverlayArgs;
use crate::image_layer;

/// The configuration that `args` ask for, not yet checked.
pub(crate) fn configure(args: &OverlayArgs) -> Result<Config> {
    let mut config = Config::default();
    for options in &args.options {
        config.apply_options(options)?;
    }
    if !args.lower.is_empty() {
        ensure!(
            config.lowers.is_empty(),
            "both --lower and -o lowerdir= were given, so their order is unclear; use one of them"
        );
        config.lowers.clone_from(&args.lower);
    }
    if args.upper.is_some() {
        ensure!(
            config.upper.is_none(),
            "both --upper and -o upperdir= were given; use one of them"
        );
        config.upper.clone_from(&args.upper);
        config.create_upper = true;
    }
    if args.image.is_some() {
        ensure!(config.image_name.is_none(), "both --image and -o image= were given; use one");
        config.image_name.clone_from(&args.image);
    }
    config.store = args.store.clone().or(config.store);
    Ok(config)
}

/// Looks up the image that `config` names, if any, and makes it the bottom layer.
pub(crate) fn find_image(config: &mut Config) -> Result<Option<Image>> {
    let Some(name) = &config.image_name else { return Ok(None) };
    let image = Store::open(config.store.as_deref())?.image(name)?;
    config.image_name = Some(image.files.name.clone());
    config.image = Some(image.files.clone());
    Ok(Some(image))
}

/// The folders made for one mount. They are removed again unless it succeeds.
#[must_use]
pub(crate) struct Created {
    /// Parents first.
    folders: Vec<PathBuf>,
    work: Option<PathBuf>,
}

impl Created {
    /// Creates the upper and work folder of a checked `config`, where they are missing.
    pub(crate) fn missing_folders(config: &Config) -> Result<Self> {
        let mut created = Self { folders: Vec::new(), work: None };
        if let (Some(upper), Some(work)) = (&config.upper, &config.work) {
            if created.create(upper)? {
                resemble_top(upper, config)
                    .with_context(|| format!("cannot set up upper layer {upper:?}"))?;
            }
            created.work = created.create(work)?.then(|| work.clone());
        }
        Ok(created)
    }

    pub(crate) fn keep(mut self) {
        self.folders.clear();
        self.work = None;
    }

    /// Returns whether `path` was missing.
    fn create(&mut self, path: &Path) -> Result<bool> {
        if path.exists() {
            return Ok(false);
        }
        if let Some(parent) = path.parent() {
            self.create(parent)?;
        }
        match fs::create_dir(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
            made => made.with_context(|| format!("cannot create {path:?}"))?,
        }
        self.folders.push(path.into());
        Ok(true)
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        for folder in self.folders.iter().rev() {
            // A mount that raced with ours may have won these folders.
            let Some(_lock) = File::open(folder).ok().filter(|dir| dir.try_lock().is_ok()) else {
                return;
            };
            let removed = match self.work.as_ref() == Some(folder) {
                true => remove_work(folder),
                false => fs::remove_dir(folder),
            };
            if let Err(error) = removed {
                tracing::warn!("cannot remove {folder:?} again: {error}");
            }
        }
    }
}

fn remove_work(work: &Path) -> std::io::Result<()> {
    // The kernel leaves this one with mode 0. If it stays so, the removal reports it.
    let _ = fs::set_permissions(work.join("work"), Permissions::from_mode(0o700));
    fs::remove_dir_all(work)
}

/// The merged root shows the upper's mode and owner, so a new upper takes the top lower's.
fn resemble_top(upper: &Path, config: &Config) -> Result<()> {
    match config.image {
        Some(_) => {
            image_layer::disinherit(upper)?;
            image_layer::resemble(upper, &image_layer::root_of(config)?, config)
        }
        None => Ok(resemble(upper, &config.lowers[0])?),
    }
}

fn resemble(upper: &Path, lower: &Path) -> std::io::Result<()> {
    let model = lower.metadata()?;
    match chown(upper, Some(model.uid()), Some(model.gid())) {
        // Only root may give a folder away, and only to ids that its namespace maps.
        Err(e) if [ErrorKind::PermissionDenied, ErrorKind::InvalidInput].contains(&e.kind()) => {}
        owned => owned?,
    }
    fs::set_permissions(upper, Permissions::from_mode(model.mode() | 0o700))
}
