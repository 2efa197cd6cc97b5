//! Finds who can do a job: a live mount's server, or this process on the layers.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use plyfs_host::{MountEntry, terminal};
use plyfs_image_store::Privileges;
use plyfs_kernel_overlay::{layers_of, refuse_if_mounted};
use plyfs_overlay::{Bases, Config, Flaw, Overlay, is_real_root};
use plyfs_workspace::layers::{self, Created, for_reading};
use plyfs_workspace::{GuestUpper, Held, Selection, as_owner, partial, plainly};
use rustix::fs::Mode;
use rustix::io::Errno;

use crate::backend::Backend;
use crate::control::Client;
use crate::job::{Job, Outcome};
use crate::mounts;

pub enum Target {
    /// Not yet checked.
    Layers(Box<Config>),
    /// The same, with a VM's disk as the upper.
    Disk(Box<Config>),
    Fuse(Client, PathBuf),
    Kernel(MountEntry),
}

impl Target {
    pub fn of_layers(mut config: Config) -> Result<Self> {
        layers::find_image(&mut config)?;
        layers::image::keep_owners(&mut config);
        // The changes are to be made safe, and a misspelt upper is not an empty one.
        (config.create_upper, config.volatile, config.no_sync) = (false, false, false);
        if GuestUpper::is_meant_by(&config) {
            return Ok(Self::Disk(config.into()));
        }
        // Checking the configuration says what is wrong with an upper that cannot be opened.
        match config.upper.as_deref().map(Bases::crosses_mounts) {
            Some(Err(error)) if error.is(Errno::NOTSUP) || error.is(Errno::IO) => {
                return Err(error.into());
            }
            found => config.crosses_mounts |= matches!(found, Some(Ok(true))),
        }
        Ok(Self::Layers(config.into()))
    }

    pub fn mounted_on(given: &Path) -> Result<Self> {
        let (entry, backend) = mounts::find(given)?;
        if backend == Backend::Kernel {
            return Ok(Self::Kernel(entry));
        }
        match Client::find(&entry)? {
            Some(server) => Ok(Self::Fuse(server, entry.mountpoint)),
            None if mounts::is_dead(&entry.mountpoint) => bail!(
                "the server of {given:?} has gone; clear it with `plyfs unmount`, and name its layers"
            ),
            None => {
                bail!("the server of {given:?} is in another network namespace; run this there")
            }
        }
    }

    pub fn run(&self, job: &Job) -> Result<Outcome> {
        match self {
            Self::Fuse(server, mountpoint) => {
                flush(mountpoint)?;
                server.run(job)
            }
            Self::Kernel(entry) => {
                ensure!(
                    !matches!(job, Job::Refresh),
                    "kernel overlayfs cannot see its lowers change; unmount it and mount it again, \
                     or use --backend fuse"
                );
                ensure!(
                    !matches!(job, Job::Commit(_)),
                    "kernel overlayfs cannot hold its writers meanwhile; unmount it and name its \
                     layers instead (`plyfs status` shows them), or mount with --backend fuse"
                );
                ensure!(
                    !job.writes(),
                    "the layers of kernel overlayfs must not change under it; unmount it and name \
                     its layers instead (`plyfs status` shows them), or mount with --backend fuse"
                );
                let mut config = for_reading(&kernel_layers(entry)?)?.as_written()?;
                // What it holds is in use.
                config.work = None;
                job.run_unlocked(&config)
            }
            Self::Disk(config) => on_disk(config, job),
            Self::Layers(config) => match job {
                Job::Review(review) => to_read(config)?.review(review).map(Outcome::Shown),
                Job::Apply { dry_run: true, .. } => {
                    job.suits(config)?;
                    to_read(config)?.list().map(Outcome::Changes)
                }
                Job::Apply { force, .. } => {
                    let held = to_change(config, job)?;
                    partial::finish_interrupted(&held, *force)?;
                    held.apply(*force).map(Outcome::Changes)
                }
                Job::ApplyOnly { .. } | Job::Discard(_) => {
                    let held = to_change(config, job)?;
                    held.with_overlays(|open| job.run_on_paths(&held, &Vec::from_iter(&open)))
                }
                _ => as_owner(|| on_layers(config, job)),
            },
        }
    }

    /// The folder from which a user names the changes.
    pub fn folder(&self) -> PathBuf {
        match self {
            Self::Fuse(_, mountpoint) | Self::Kernel(MountEntry { mountpoint, .. }) => {
                mountpoint.clone()
            }
            // The job says what is wrong with a folder that cannot be found.
            Self::Layers(config) | Self::Disk(config) => {
                config.lowers.first().and_then(|top| top.canonicalize().ok()).unwrap_or("/".into())
            }
        }
    }
}

fn on_disk(config: &Config, job: &Job) -> Result<Outcome> {
    job.suits(config)?;
    let (privileges, must_agree) = match job {
        Job::Check { .. } => bail!("the upper is a file; `e2fsck` checks a VM's disk"),
        Job::Discard(_) => {
            bail!("plyfs never writes to a VM's disk; give `apply` the paths to keep")
        }
        Job::Apply { dry_run, force } => {
            (Privileges::Dropped, (!dry_run && !force).then(Selection::default))
        }
        Job::ApplyOnly { paths, force } => (Privileges::Dropped, (!force).then(|| paths.clone())),
        _ => (Privileges::Kept, None),
    };
    let upper = GuestUpper::unpack(config, privileges)?;
    must_agree.map_or(Ok(()), |paths| upper.refuse_conflicts(&paths))?;
    Target::Layers(upper.config.clone().into()).run(job)
}

fn to_read(config: &Config) -> Result<Held> {
    Held::of(&for_reading(config)?)?.as_written()
}

fn to_change(config: &Config, job: &Job) -> Result<Held> {
    job.suits(config)?;
    let config = config.checked()?;
    as_owner(|| Bases::refuse_swapped(&config).map_err(plainly))?;
    Held::of(&config)?.as_written()
}

fn on_layers(config: &Config, job: &Job) -> Result<Outcome> {
    // The kernel's index holds changes that the upper shows only once an overlay has opened it.
    let needs_index = config.index && config.upper.is_some() && matches!(job, Job::Commit(_));
    if !job.writes() && !needs_index {
        return job.run_unlocked(&for_reading(config)?.as_written()?);
    }
    let config = config.checked()?.as_written()?;
    refuse_if_mounted(&config)?;
    let is_check = matches!(job, Job::Check { .. });
    let mut leftovers = if is_check { plyfs_overlay::check(&config)? } else { Vec::new() };
    leftovers.retain(|finding| finding.flaw == Flaw::Leftover);
    let created = Created::missing_work(&config)?;
    // The engine gives each file its mode itself.
    rustix::process::umask(Mode::empty());
    let overlay = Overlay::open(&config)?;
    created.keep();
    let mut outcome = job.run_on(&overlay, &config)?;
    if let Outcome::Problems(problems) = &mut outcome {
        // Opening has cleared them.
        leftovers.iter_mut().for_each(|finding| finding.repaired = true);
        problems.extend(leftovers.into_iter().map(Into::into));
    }
    Ok(outcome)
}

fn kernel_layers(entry: &MountEntry) -> Result<Config> {
    let mut config = layers_of(entry);
    for path in config.lowers.iter().chain(&config.data_lowers).chain(&config.upper) {
        ensure!(
            path.is_absolute(),
            "it was mounted with the relative path {path:?}; name its layers instead"
        );
        ensure!(
            !path.starts_with(&entry.mountpoint),
            "it covers its own layer {path:?}; unmount it and name its layers instead"
        );
    }
    layers::find_image(&mut config)?;
    config.work = config.work.filter(|work| work.is_absolute());
    config.user_xattr = entry.option("userxattr").is_some();
    ensure!(
        config.user_xattr || is_real_root(),
        "only root can read its markers; run this as root"
    );
    Ok(config)
}

/// Has the kernel send the server what programs wrote through mappings.
fn flush(mountpoint: &Path) -> Result<()> {
    match plyfs_host::sys::sync_filesystem(mountpoint) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            terminal::note("cannot enter the mount, so writes to mapped files may not count yet");
            Ok(())
        }
        flushed => flushed.with_context(|| format!("cannot flush {mountpoint:?}")),
    }
}
