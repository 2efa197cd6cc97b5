//! Which overlays hold a run's changes, and where their uppers are.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plyfs_overlay::{Config, PORTABLE};
use plyfs_sandbox::{Backend, Identity, Medium, Scratch, View, Volume};

use super::container::Container;
use super::{image_root, volume};
use crate::{Held, enter_namespace};

/// What the user asked for, checked.
pub struct Plan<'a> {
    /// It has an upper only if the user gave one.
    pub config: &'a Config,
    pub container: Option<&'a Container>,
    pub allowed: &'a [PathBuf],
    pub purpose: Purpose,
    pub has_mount_options: bool,
    /// Whether the changes must be in `tmpfs`, which otherwise comes last.
    pub is_in_memory: bool,
    pub tmpfs: Medium,
}

/// What is done with the changes of a command that succeeds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    List,
    Apply,
    Commit,
}

pub struct Layout {
    pub scratch: Scratch,
    /// The user's layers, with an upper.
    pub config: Config,
    pub shape: Shape,
    /// Whether the upper is in `scratch`.
    pub is_temporary: bool,
    /// Each held one has its upper in `scratch`.
    pub volumes: Vec<Volume>,
}

pub enum Shape {
    /// One overlay holds the whole machine, and the user's layers are not mounted. Files then move
    /// and link between the folder and the rest as they do without plyfs.
    Joined(Config),
    /// The user's layers are mounted on their folder, and this overlay holds the rest.
    Split(Config),
    /// The user's layers lie over `/`.
    Whole,
    /// They are an image, and the root.
    Image,
    /// They hold their folder, and nothing holds the rest.
    FolderAlone,
}

impl Layout {
    pub fn new(plan: &Plan<'_>, backend: Backend) -> Result<Self> {
        let asked = plan.config;
        let in_memory = || Scratch::outside(asked, &plan.tmpfs, backend);
        let scratch = match plan.is_in_memory {
            true => in_memory(),
            false => Scratch::outside(asked, &Medium::Disk, backend).or_else(|error| {
                if !PORTABLE && enter_namespace(Identity::Same).is_ok() {
                    in_memory()
                } else {
                    Err(error)
                }
            }),
        }?;
        let (mut config, is_temporary) = (asked.clone(), asked.upper.is_none());
        if is_temporary {
            config = with_upper_in(asked, scratch.path())?;
            // What will be discarded need not reach the disk.
            config.discards = plan.purpose != Purpose::Apply;
            config.volatile = config.discards;
        }
        let is_fuse = matches!(backend, Backend::Fuse(_));
        let shape = if let Some(container) = plan.container {
            image_root::prepare(container, plan.allowed, &scratch, &mut config)?;
            Shape::Image
        } else if PORTABLE {
            Shape::FolderAlone
        } else {
            config.hidden.push(scratch.path().into());
            // What is mounted in a folder does not belong in an image of it.
            config.crosses_mounts |= is_fuse && plan.purpose != Purpose::Commit;
            let is_plain = config.lowers.len() == 1 && !plan.has_mount_options;
            if config.lowers[0].parent().is_none() {
                Shape::Whole
            } else if is_temporary && is_plain && config.crosses_mounts {
                let mut home = config.clone();
                (home.upper, home.work, home.hidden) =
                    (None, Some(scratch.path().into()), Vec::new());
                Shape::Joined(home.outside().context("there is no work folder")?)
            } else {
                Shape::Split(config.outside().context("there is no work folder")?)
            }
        };
        let volumes = plan.container.iter().flat_map(|container| &container.volumes).enumerate();
        let volumes =
            volumes.map(|(number, it)| volume::with_overlay(it, number, &scratch, backend));
        let volumes = volumes.collect::<Result<_>>()?;
        Ok(Self { scratch, config, shape, is_temporary, volumes })
    }

    pub fn folder(&self) -> &Path {
        &self.config.lowers[0]
    }

    pub fn view(&self) -> View<'_> {
        let (folder, config) = (self.folder(), &self.config);
        match &self.shape {
            Shape::Joined(machine) => View::Machine { machine, folder, own: None },
            Shape::Split(machine) => View::Machine { machine, folder, own: Some(config) },
            Shape::Whole => View::Machine { machine: config, folder, own: None },
            Shape::Image => View::Image(config),
            Shape::FolderAlone => View::Folder(config),
        }
    }

    pub fn held(&self) -> Held {
        let layers = self.view().overlays().into_iter().rev().cloned().collect();
        Held { folder: PathBuf::from(self.folder()), layers }
    }
}

/// `config` with a new upper in `folder`, checked.
pub(super) fn with_upper_in(config: &Config, folder: &Path) -> Result<Config> {
    let mut config = config.clone();
    (config.upper, config.work, config.create_upper) = (Some(folder.join("upper")), None, true);
    Ok(config.checked()?)
}
