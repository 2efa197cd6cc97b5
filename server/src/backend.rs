//! Tries the backends in order of preference.

use std::fmt;

use anyhow::{Result, bail};
use clap::ValueEnum;
use plyfs_host::{remove_tree, terminal};
use plyfs_overlay::Config;
use plyfs_sandbox::Failure;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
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

/// Goes on to the next backend only where one is unavailable, and tells the user so.
pub fn first_working<T>(
    order: &[Backend],
    action: &str,
    attempt: impl Fn(Backend) -> Result<T, Failure>,
) -> Result<T> {
    let mut reasons = Vec::new();
    for &backend in order {
        match attempt(backend) {
            Ok(made) => {
                for reason in reasons {
                    terminal::note(format_args!("using the {backend} backend, as {reason}"));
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
pub fn unmarking_on_failure<T>(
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
