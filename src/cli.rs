//! The command line and its help.

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::changes::{ApplyArgs, DiscardArgs, RefreshArgs};
use crate::commands::check::CheckArgs;
use crate::commands::commit::CommitArgs;
use crate::commands::diff::DiffArgs;
use crate::commands::doctor::DoctorArgs;
use crate::commands::history::{LogArgs, UndoArgs};
use crate::commands::image::ImageArgs;
use crate::commands::manual::{EXIT_STATUS, ManualArgs};
use crate::commands::mount::MountArgs;
use crate::commands::run::RunArgs;
use crate::commands::snapshotter::SnapshotterArgs;
use crate::commands::status::StatusArgs;
use crate::commands::unmount::UnmountArgs;
use crate::commands::virtiofs::VirtiofsArgs;
use crate::commands::vm_disk::VmDiskArgs;
use crate::commands::workspace::WorkspaceArgs;

/// A rootless union filesystem that behaves as kernel overlayfs does
#[derive(Parser)]
#[command(
    version,
    after_help = format!("Example:\n  plyfs run -- make install     # see what it would change here

As a mount program, for container tools and for mount(8):
  plyfs [-f] [-d] -o OPTIONS TARGET
  plyfs SOURCE TARGET -o OPTIONS

{EXIT_STATUS}")
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// The error is also how clap gives help.
    pub(crate) fn read() -> Result<Self, clap::Error> {
        Self::try_parse().map_err(|mut error| {
            // By its spelling alone, `import` would be taken for `mount`.
            if let Some(word) = error.get(ContextKind::InvalidSubcommand).map(ToString::to_string)
                && let Some(image) = Self::command().find_subcommand("image")
                && image.find_subcommand(&word).is_some()
            {
                let meant = ContextValue::String(format!("image {word}"));
                error.insert(ContextKind::SuggestedSubcommand, meant);
            }
            error
        })
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Mount layers as one merged folder
    #[command(after_help = "Examples:
  plyfs mount --lower app --lower base --upper changes merged
  plyfs mount --image debian --upper changes merged
  plyfs mount -o lowerdir=app:base,upperdir=changes,workdir=work merged")]
    Mount(MountArgs),
    /// Unmount, and wait until the upper is free
    #[command(alias = "umount")]
    #[command(after_help = "Example:\n  plyfs unmount --sync merged")]
    Unmount(UnmountArgs),
    /// Run a command in a copy-on-write view of the whole machine, and list its changes
    #[command(after_help = "Examples:
  plyfs run -- sh -c 'rm -r src; ls'       # the changes are listed, then discarded
  plyfs run -W fix -- npm install          # the changes are kept in the workspace \"fix\"
  plyfs run --ask -- make install          # it shows the changes, and asks what to do
  plyfs run --upper ../changes -- make     # the changes are kept in ../changes
  plyfs run --apply --memory 2G -- make    # the changes are made if it succeeds
  plyfs run --allow ~/.npm -- npm ci       # only the cache is really written
  plyfs run --image debian -- bash         # the image is the root
  plyfs run --image debian -v .:/src:ro --commit app --cache -- cp -r /src /app")]
    Run(RunArgs),
    /// Show the changes of a workspace or an upper layer
    Diff(DiffArgs),
    /// Make the changes real, all or only some
    Apply(ApplyArgs),
    /// Drop the changes at some paths
    Discard(DiscardArgs),
    /// List the steps of a workspace
    Log(LogArgs),
    /// Take back a workspace's last step, or go to any other
    Undo(UndoArgs),
    /// List, fork and remove workspaces
    #[command(after_help = "Example:\n  plyfs workspace fork fix other")]
    Workspace(WorkspaceArgs),
    /// Store the changes as a new layer on the image
    Commit(CommitArgs),
    /// Show a live mount the changes made to its lowers
    Refresh(RefreshArgs),
    /// Look for needless whiteouts, broken redirects, leftovers and damaged store files
    Check(CheckArgs),
    /// Serve layers to a virtual machine, as a vhost-user-fs device
    #[command(after_help = "Example:
  plyfs virtiofs --socket fs.sock --lower base --upper changes

It ends when the VMM disconnects. Then, and on SIGUSR1, it prints its request counts.")]
    Virtiofs(VirtiofsArgs),
    /// Pull, push, inspect and remove OCI images
    #[command(after_help = "Example:\n  plyfs image pull docker.io/library/debian:12")]
    Image(ImageArgs),
    /// Serve containerd's snapshot API, with lazy pulls
    #[command(after_help = "Example:
  plyfs snapshotter --socket /run/plyfs-snapshotter/socket --store /var/lib/plyfs")]
    Snapshotter(SnapshotterArgs),
    /// Write an image as two disks that a guest's own kernel merges
    #[command(after_help = "Examples:
  plyfs vm-disk --image debian vm1
  plyfs vm-disk --image debian --upper changes --size 4G --format raw vm2")]
    VmDisk(VmDiskArgs),
    /// Show a mount's layers, backend, requests and copy-ups
    #[command(after_help = "Example:\n  plyfs status merged --json")]
    Status(StatusArgs),
    /// Say which backends work here, and how to enable the others
    #[command(after_help = "Examples:\n  plyfs doctor\n  plyfs doctor --self-test")]
    Doctor(DoctorArgs),
    /// Write the man pages, and completions for bash, zsh and fish
    Manual(ManualArgs),
}
