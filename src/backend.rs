//! Tries the backends in order of preference.

use std::fmt;
use std::path::Path;

use anyhow::{Result, bail};
use clap::ValueEnum;
use plyfs_kernel_overlay::{self as kernel, Claim};
use plyfs_layer_index::host::remove_tree;
use plyfs_overlay::Config;
pub(crate) use plyfs_sandbox::Failure;
use serde::{Deserialize, Serialize};

use crate::layers::Created;
use crate::output;
use crate::server::Server;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Backend {
    /// plyfs's own engine, served over FUSE
    Fuse,
    /// Kernel overlayfs
    Kernel,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fuse => "fuse",
            Self::Kernel => "kernel",
        })
    }
}

/// A mount that has just been made.
pub(crate) enum Mounted {
    Fuse(Box<Server>),
    Kernel(Claim),
}

/// Mounts the checked `config` with the first backend of `order` that can.
pub(crate) fn mount(order: &[Backend], config: &Config, mountpoint: &Path) -> Result<Mounted> {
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

/// Goes on to the next backend only where one is unavailable, and tells the user so.
pub(crate) fn first_working<T>(
    order: &[Backend],
    action: &str,
    attempt: impl Fn(Backend) -> Result<T, Failure>,
) -> Result<T> {
    let mut reasons = Vec::new();
    for &backend in order {
        match attempt(backend) {
            Ok(made) => {
                for reason in reasons {
                    output::note(format_args!("using the {backend} backend, as {reason}"));
                }
                return Ok(made);
            }
            Err(Failure::BadInput(error)) => return Err(error),
            Err(Failure::Unavailable(error)) => {
                reasons.push(format!("the {backend} backend failed: {error:#}"));
            }
        }
    }
    match reasons.as_slice() {
        [only] => bail!("cannot {action}: {only}"),
        all => bail!("cannot {action}:\n  {}", all.join("\n  ")),
    }
}

/// A mount that failed wrote nothing, so its `volatile` marker would turn the next one away for
/// no reason.
pub(crate) fn unmarking_on_failure<T>(
    configs: &[&Config],
    mount: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let markers = configs.iter().filter(|it| it.volatile).filter_map(|it| it.volatile_marker());
    let own: Vec<_> = markers.filter(|marker| matches!(marker.try_exists(), Ok(false))).collect();
    let mounted = mount();
    for marker in own.iter().filter(|_| matches!(mounted, Err(Failure::Unavailable(_)))) {
        if let Err(error) = remove_tree(marker) {
            tracing::warn!("cannot remove {marker:?}: {error}");
        }
    }
    mounted
}

fn mount_fuse(config: &Config, mountpoint: &Path) -> Result<Mounted, Failure> {
    // First, because opening the layers already prepares the work folder.
    crate::probe::probe_fuse().map_err(Failure::Unavailable)?;
    kernel::refuse_if_mounted(config).map_err(|error| Failure::BadInput(error.into()))?;
    Server::mount(config, mountpoint).map(|server| Mounted::Fuse(server.into()))
}

pub(crate) fn mount_kernel(config: &Config, mountpoint: &Path) -> Result<Claim> {
    match &config.image {
        #[cfg(target_os = "linux")]
        Some(image) => crate::kernel_image::mount_kernel(config, image, mountpoint),
        _ => Ok(kernel::mount(config, mountpoint)?),
    }
}
