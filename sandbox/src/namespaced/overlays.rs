//! Mounts the overlays of a view, and the other parts of its plan, on the stage.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plyfs_host::remove_tree;
use plyfs_overlay::{Config, RedirectDir};

use super::plan::{Lower, Part, Source};
use super::server;
use super::stage::{Stage, Tree};
use super::stand_ins::in_upper;
use crate::channel::Channel;
use crate::{Failure, MountKernel, Sandbox, View};

/// One overlay spans all of the machine's filesystems, and `parts` lie on it.
pub(super) fn mount_fuse(
    sandbox: &Sandbox<'_>,
    parts: &[Part],
    server: &Channel,
    stage: &mut Stage,
) -> Result<(), Failure> {
    let (view, overlays) = (sandbox.view, server::overlays_of(sandbox));
    let connect = |config: &&Config| {
        let mountpoint = stage.new_folder()?;
        anyhow::Ok((plyfs_fusefs::connect(config, &mountpoint)?, mountpoint))
    };
    let connected: Result<(Vec<_>, Vec<_>)> = overlays.iter().map(connect).collect();
    let (connections, mountpoints) = connected.map_err(Failure::Unavailable)?;
    server::hand_over(server, &connections)?;
    drop(connections);
    for ((path, _), mountpoint) in sandbox.held_volumes().zip(&mountpoints[view.overlays().len()..])
    {
        stage.volumes.push((path.into(), Tree::of(mountpoint).map_err(Failure::Unavailable)?));
    }
    add_to_served(view, parts, &mountpoints, stage).map_err(Failure::Unavailable)
}

pub(super) fn add_to_served(
    view: View<'_>,
    parts: &[Part],
    mountpoints: &[PathBuf],
    stage: &mut Stage,
) -> Result<()> {
    stage.add("/", Tree::of(&mountpoints[0])?);
    let View::Machine { machine, folder, own } = view else { return Ok(()) };
    for Part { path, source } in parts {
        let served = mountpoints[0].join(path.strip_prefix("/")?);
        match source {
            Source::Bind => stage.add(path, Tree::read_only(path)?),
            // The upper may have deleted it.
            Source::Served if served.try_exists()? => stage.add(path, Tree::of(&served)?),
            Source::Writable(_) => {
                let mount = |config: &_, at: &_| Ok(plyfs_kernel_overlay::mount(config, at)?);
                let added = writable(machine, path, path.clone(), stage)
                    .and_then(|config| add_overlay(&config, path, mount, stage));
                if let Err(error) = added {
                    tracing::debug!("serving {path:?} over FUSE: {error:#}");
                }
            }
            Source::Served | Source::ReadOnly(_) => {}
        }
    }
    if own.is_some() {
        stage.add(folder, Tree::of(&mountpoints[1])?);
    }
    Ok(())
}

/// `parts` are all that there is of the machine.
pub(super) fn mount_kernel(
    sandbox: &Sandbox<'_>,
    parts: &[Part],
    mount: MountKernel,
    stage: &mut Stage,
) -> Result<()> {
    for (path, config) in sandbox.held_volumes() {
        let tree = kernel_overlay(config, mount, stage)?;
        stage.volumes.push((path.into(), tree));
    }
    let View::Machine { machine, folder, own } = sandbox.view else {
        return add_overlay(sandbox.view.overlays()[0], "/".as_ref(), mount, stage);
    };
    own.map_or(Ok(()), |own| add_overlay(own, folder, mount, stage))?;
    for Part { path, source } in parts {
        let (Source::Writable(lower) | Source::ReadOnly(lower)) = source else {
            // A file may have been deleted since.
            if path.try_exists()? {
                stage.add(path, Tree::read_only(path)?);
            }
            continue;
        };
        let lower = match lower {
            Lower::Real => path.clone(),
            Lower::Skeleton(skeleton) => {
                let copy = stage.new_folder()?;
                skeleton.write(&copy).with_context(|| format!("cannot copy from {path:?}"))?;
                copy
            }
        };
        // What cannot be held is read-only. Through a bind its sockets connect, so that comes last.
        if let Source::Writable(_) = source {
            let config = writable(machine, path, lower.clone(), stage)?;
            match add_overlay(&config, path, mount, stage).map_err(Failure::of_kernel) {
                Ok(()) => continue,
                Err(Failure::BadInput(error)) => return Err(error),
                Err(Failure::Unavailable(error)) => tracing::debug!("{path:?}: {error:#}"),
            }
        }
        let config = read_only(machine, lower.clone(), stage)?;
        if let Err(error) = add_overlay(&config, path, mount, stage) {
            tracing::debug!("{path:?}: {error:#}");
            if lower.try_exists()? {
                stage.add(path, Tree::alone_read_only(&lower)?);
            }
        }
    }
    Ok(())
}

fn writable(machine: &Config, path: &Path, lower: PathBuf, stage: &Stage) -> Result<Config> {
    let works = machine.work.as_ref().context("there is no work folder")?.join("mounts");
    let work = works.join(stage.parts.len().to_string());
    // That of an earlier run may belong to another upper.
    remove_tree(&work).with_context(|| format!("cannot remove {work:?}"))?;
    fs::create_dir_all(&work).with_context(|| format!("cannot create {work:?}"))?;
    let mut config = machine.clone();
    (config.lowers, config.redirect_dir) = (vec![lower], Some(RedirectDir::NoFollow));
    (config.upper, config.work) = (Some(in_upper(machine, path)), Some(work));
    config.volatile |= machine.no_sync;
    Ok(config)
}

fn read_only(machine: &Config, lower: PathBuf, stage: &mut Stage) -> Result<Config> {
    let mut config = Config::default();
    // Without an upper, the kernel wants two lowers.
    config.lowers = vec![lower, stage.new_folder()?];
    (config.user_xattr, config.redirect_dir) = (machine.user_xattr, Some(RedirectDir::NoFollow));
    Ok(config)
}

fn add_overlay(config: &Config, path: &Path, mount: MountKernel, stage: &mut Stage) -> Result<()> {
    kernel_overlay(config, mount, stage).map(|tree| stage.add(path, tree))
}

fn kernel_overlay(config: &Config, mount: MountKernel, stage: &mut Stage) -> Result<Tree> {
    let mut config = config.clone();
    config.flags.dev = Some(false);
    let mountpoint = stage.new_folder()?;
    stage.claims.push(mount(&config, &mountpoint)?);
    Tree::of(&mountpoint)
}
