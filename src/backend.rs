//! Tries the backends in order of preference.

use std::fmt;
use std::path::Path;

use anyhow::{Error, Result, bail};
use clap::ValueEnum;
use plyfs_kernel_overlay::{self as kernel, Claim};
use plyfs_overlay::Config;
use serde::{Deserialize, Serialize};

use crate::layers::Created;
use crate::server::Server;
use crate::{output, sys};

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

/// Why one backend did not mount.
pub(crate) enum Failure {
    /// The layers are at fault, so falling back would only hide the cause.
    BadInput(Error),
    /// The backend cannot do this here.
    Unavailable(Error),
}

/// Mounts the checked `config` with the first backend of `order` that can.
pub(crate) fn mount(order: &[Backend], config: &Config, mountpoint: &Path) -> Result<Mounted> {
    let created = Created::missing_folders(config)?;
    let marker = config.volatile_marker();
    let own_marker =
        marker.filter(|marker| config.volatile && matches!(marker.try_exists(), Ok(false)));
    let mut reasons = Vec::new();
    for &backend in order {
        let attempt = match backend {
            Backend::Fuse => mount_fuse(config, mountpoint),
            Backend::Kernel => mount_kernel(config, mountpoint),
        };
        match attempt {
            Ok(mounted) => {
                created.keep();
                for reason in reasons {
                    output::note(format_args!("using the {backend} backend, as {reason}"));
                }
                return Ok(mounted);
            }
            Err(Failure::BadInput(error)) => return Err(error),
            Err(Failure::Unavailable(error)) => {
                reasons.push(format!("the {backend} backend failed: {error:#}"));
                own_marker.iter().for_each(|marker| unmark(marker));
            }
        }
    }
    match reasons.as_slice() {
        [only] => bail!("cannot mount {mountpoint:?}: {only}"),
        all => bail!("cannot mount {mountpoint:?}:\n  {}", all.join("\n  ")),
    }
}

/// A mount that failed wrote nothing, so its marker would turn the next one away for no reason.
fn unmark(marker: &Path) {
    match std::fs::remove_dir_all(marker) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            tracing::warn!("cannot remove {marker:?}: {error}");
        }
        _ => {}
    }
}

fn mount_fuse(config: &Config, mountpoint: &Path) -> Result<Mounted, Failure> {
    // First, because opening the layers already prepares the work folder.
    sys::probe_fuse().map_err(Failure::Unavailable)?;
    kernel::refuse_if_mounted(config).map_err(|error| Failure::BadInput(error.into()))?;
    Server::mount(config, mountpoint).map(|server| Mounted::Fuse(server.into()))
}

fn mount_kernel(config: &Config, mountpoint: &Path) -> Result<Mounted, Failure> {
    let mounted = match &config.image {
        #[cfg(target_os = "linux")]
        Some(image) => crate::kernel_image::mount_kernel(config, image, mountpoint),
        _ => kernel::mount(config, mountpoint).map_err(Error::from),
    };
    match mounted {
        Ok(claim) => Ok(Mounted::Kernel(claim)),
        Err(error) if error.downcast_ref().is_some_and(kernel::Error::is_bad_input) => {
            Err(Failure::BadInput(error))
        }
        Err(error) => Err(Failure::Unavailable(error)),
    }
}
