//! The world that `plyfs run` gives a command: a copy-on-write view of the whole machine.
//!
//! No write of the command is real unless its path is allowed, and no process that it starts can
//! reach the real files later. Where that cannot be had, the command is not started.
//!
//! | Module | Used | The view is | The real files are |
//! |---|---|---|---|
//! | `namespaced` | on Linux | the command's root | out of sight |
//! | `beside` | on macOS, and where namespaces are refused | a temporary folder | read-only |

mod beside;
mod channel;
mod command;
mod entrance;
#[cfg(target_os = "linux")]
mod keeper;
#[cfg(target_os = "linux")]
mod namespaced;
mod prepared;
mod recording;
mod scratch;
mod services;
mod shared;
#[cfg(target_os = "linux")]
mod subordinate;
#[cfg(target_os = "linux")]
mod supervisor;
mod sys;
#[cfg(target_os = "linux")]
mod user_namespace;

use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use plyfs_kernel_overlay::Claim;
use plyfs_overlay::{Config, OpenError, Overlay};

pub use channel::Channel;
pub use command::{Command, Credentials, Ending, exit_like};
pub use entrance::Entrance;
pub use prepared::Prepared;
pub use recording::{Recorder, replay};
pub use scratch::{Medium, Scratch};
pub use shared::{SharedView, Unserved};
#[cfg(target_os = "linux")]
pub use user_namespace::{become_root, enter_namespace};

/// The folders in which the kernel shows itself. No layer can hold them.
pub const KERNEL_FOLDERS: [&str; 3] = ["dev", "proc", "sys"];
/// The files of the machine that a command in an image gets copies of.
pub const NETWORK_FILES: [&str; 2] = ["etc/resolv.conf", "etc/hosts"];

/// A command, and all that it may reach.
pub struct Sandbox<'a> {
    /// What to run.
    pub command: &'a Command,
    /// What it sees.
    pub view: View<'a>,
    /// Where the view is put together.
    pub scratch: &'a Scratch,
    /// The paths whose writes are real. Unless the view is an image, they are canonical.
    pub allowed: &'a [PathBuf],
    /// What an image shows of the machine.
    pub volumes: &'a [Volume],
    /// Which network it has.
    pub network: Network,
}

/// A real file or folder at another place in an image.
#[derive(Clone)]
pub struct Volume {
    /// Its canonical path on the machine.
    pub host: PathBuf,
    /// Its absolute path in the image.
    pub path: PathBuf,
    /// What becomes of writes to it.
    pub writes: Writes,
}

/// What becomes of the writes to a volume.
#[derive(Clone)]
pub enum Writes {
    /// They go through.
    Real,
    /// They fail.
    Refused,
    /// They go to the upper of this overlay, which is checked and has its folders.
    Held(Box<Config>),
}

/// The overlays of a view. Each is checked, and its upper and work folder exist.
#[derive(Clone, Copy)]
pub enum View<'a> {
    /// The whole machine.
    Machine {
        /// The overlay whose top lower is `/`.
        machine: &'a Config,
        /// The folder that the command is to work on. It stays held under an allowed path.
        folder: &'a Path,
        /// That folder's own overlay, if it has one.
        own: Option<&'a Config>,
    },
    /// An image as the root. It has mount points for all that is bound into it.
    Image(&'a Config),
    /// One folder alone, while the rest of the machine is read-only.
    Folder(&'a Config),
}

impl<'a> View<'a> {
    /// The root's overlay comes first.
    pub fn overlays(self) -> Vec<&'a Config> {
        match self {
            Self::Machine { machine, own, .. } => [machine].into_iter().chain(own).collect(),
            Self::Image(only) | Self::Folder(only) => vec![only],
        }
    }
}

/// Which network a command has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Network {
    /// The machine's.
    Host,
    /// A loopback of its own.
    Loopback,
}

/// Who a plain user is in a new user namespace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    /// The same user.
    Same,
    /// Root, with their subordinate ids as the other users.
    Root,
}

/// Fails, as macOS has no namespaces.
#[cfg(target_os = "macos")]
pub fn enter_namespace(_: Identity) -> Result<Option<String>> {
    anyhow::bail!("mount namespaces need Linux")
}

/// Opens an overlay, and sets the process up to serve it.
pub type OpenOverlay = fn(&Config) -> Result<Overlay, OpenError>;
/// Mounts kernel overlayfs, with the image if there is one.
pub type MountKernel = fn(&Config, &Path) -> Result<Claim>;

/// What makes the view.
#[derive(Clone, Copy)]
pub enum Backend {
    /// plyfs's own engine.
    Fuse(OpenOverlay),
    /// Kernel overlayfs.
    Kernel(MountKernel),
}

/// Why a backend made no view.
#[derive(Debug)]
pub enum Failure {
    /// The layers are at fault, so another backend would only hide the cause.
    BadInput(Error),
    /// The backend cannot do this here.
    Unavailable(Error),
}

impl Failure {
    /// Its cause, where there is no other backend to try.
    pub fn into_error(self) -> Error {
        let (Self::BadInput(error) | Self::Unavailable(error)) = self;
        error
    }

    /// Sorts an error of the kernel backend.
    pub fn of_kernel(error: Error) -> Self {
        match error.downcast_ref().is_some_and(plyfs_kernel_overlay::Error::is_bad_input) {
            true => Self::BadInput(error),
            false => Self::Unavailable(error),
        }
    }
}
