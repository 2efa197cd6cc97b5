//! Mounting with whichever backend can.

use std::path::Path;

use anyhow::Result;
use plyfs_kernel_overlay::{self as kernel, Claim};
use plyfs_overlay::Config;
use plyfs_sandbox::Failure;
use plyfs_workspace::layers::Created;

use crate::backend::{Backend, first_working, unmarking_on_failure};
use crate::{Server, mount_kernel, probe_fuse};

/// A mount that has just been made.
pub enum Mounted {
    Fuse(Box<Server>),
    Kernel(Claim),
}

/// Mounts the checked `config` with the first backend of `order` that can.
pub fn mount(order: &[Backend], config: &Config, mountpoint: &Path) -> Result<Mounted> {
    let created = Created::missing_folders(config)?;
    let attempt = |backend| match backend {
        Backend::Fuse => mount_fuse(config, mountpoint),
        Backend::Kernel => {
            mount_kernel(config, mountpoint).map(Mounted::Kernel).map_err(Failure::of_kernel)
        }
    };
    let action = format!("mount {mountpoint:?}");
    let mounted =
        first_working(order, &action, |it| unmarking_on_failure(&[config], || attempt(it)))?;
    created.keep();
    Ok(mounted)
}

fn mount_fuse(config: &Config, mountpoint: &Path) -> Result<Mounted, Failure> {
    // First, because opening the layers already prepares the work folder.
    probe_fuse().map_err(Failure::Unavailable)?;
    kernel::refuse_if_mounted(config).map_err(|error| Failure::BadInput(error.into()))?;
    Server::mount(config, mountpoint).map(|server| Mounted::Fuse(server.into()))
}
