//! The command line and its help.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue};
use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::backend::Backend;
use crate::commands::changes::{ApplyArgs, DiffArgs, RefreshArgs};
use crate::commands::check::CheckArgs;
use crate::commands::commit::CommitArgs;
use crate::commands::image::ImageArgs;
use crate::commands::manual::ManualArgs;
use crate::commands::run::RunArgs;
use crate::commands::virtiofs::VirtiofsArgs;
use crate::commands::vm_disk::VmDiskArgs;

pub(crate) const EXIT_STATUS: &str = "Exit status:
  0  success
  1  failure, or `check` left a problem
  2  a malformed command line
  `run` gives its command's, or 125 if plyfs failed, 126 if the command could not
  be executed, and 127 if it was not found";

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
  plyfs run --upper ../changes -- make     # the changes are kept in ../changes
  plyfs run --apply --memory 2G -- make    # the changes are made if it succeeds
  plyfs run --allow ~/.npm -- npm ci       # only the cache is really written
  plyfs run --image debian -- bash         # the image is the root")]
    Run(RunArgs),
    /// List what the upper layer changes
    Diff(DiffArgs),
    /// Move the changes into the top lower folder, and empty the upper
    Apply(ApplyArgs),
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
    /// Import, export, list and remove OCI images
    #[command(after_help = "Example:\n  plyfs image import docker://debian:12 debian")]
    Image(ImageArgs),
    /// Write an image as two disks that a guest's own kernel merges
    #[command(after_help = "Examples:
  plyfs vm-disk --image debian vm1
  plyfs vm-disk --image debian --upper changes --size 4G --format raw vm2")]
    VmDisk(VmDiskArgs),
    /// Show a mount's layers, backend, requests and copy-ups
    #[command(after_help = "Example:\n  plyfs status merged --json")]
    Status(StatusArgs),
    /// Say which backends work here, and how to enable the others
    #[command(after_help = "Example:\n  plyfs doctor")]
    Doctor(Format),
    /// Write the man pages, and completions for bash, zsh and fish
    Manual(ManualArgs),
}

/// Mount layers, as the mount program of container tools or of mount(8)
#[derive(Parser)]
#[command(
    name = "plyfs",
    version,
    args_override_self = true,
    override_usage = "plyfs [-f] [-d] -o OPTIONS TARGET\n       plyfs SOURCE TARGET -o OPTIONS",
    after_help = "Example:\n  plyfs -o lowerdir=app:base,upperdir=changes,workdir=work merged"
)]
pub(crate) struct ProgramArgs {
    /// Stay in the foreground and log to stderr; SIGTERM unmounts
    #[arg(short, long)]
    pub foreground: bool,
    /// Stay in the foreground and log in detail
    #[arg(short, long)]
    pub debug: bool,
    /// Mount options; an unknown one is a warning
    #[arg(short = 'o', required = true, long_help = OPTIONS_HELP)]
    pub options: Vec<OsString>,
    /// mount(8) passes these on.
    #[arg(short = 's', short_aliases = ['n', 'v'], hide = true)]
    _without_effect: bool,
    /// The folder where the merged view appears, after the source if there is one
    #[arg(value_name = "TARGET")]
    pub first: PathBuf,
    #[arg(hide = true)]
    pub second: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct MountArgs {
    /// Stay in the foreground and log to stderr; SIGTERM unmounts
    #[arg(short, long)]
    pub foreground: bool,
    #[command(flatten)]
    pub overlay: OverlayArgs,
    #[command(flatten)]
    pub format: Format,
    /// The folder where the merged view appears
    pub mountpoint: PathBuf,
}

#[derive(Args)]
pub(crate) struct UnmountArgs {
    /// Flush this mount's own files to disk
    #[arg(long)]
    pub sync: bool,
    #[command(flatten)]
    pub format: Format,
    /// A live or dead mount
    pub mountpoint: PathBuf,
}

#[derive(Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    pub format: Format,
    /// The mount to show [default: every plyfs mount]
    pub mountpoint: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct OverlayArgs {
    /// A read-only layer; repeat it for more, topmost first
    #[arg(long, value_name = "DIR")]
    pub lower: Vec<PathBuf>,
    /// An imported image, under all other layers
    #[arg(long, value_name = "NAME")]
    pub image: Option<String>,
    /// The image store [default: $PLYFS_STORE, or plyfs in your data folder]
    #[arg(long, value_name = "DIR")]
    pub store: Option<PathBuf>,
    /// The writable layer, created if missing; changes are staged in DIR.work
    #[arg(long, value_name = "DIR")]
    pub upper: Option<PathBuf>,
    /// Mount options, as kernel overlayfs takes them
    #[arg(short = 'o', long, long_help = OPTIONS_HELP)]
    pub options: Vec<OsString>,
    /// The backends to try, in order
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "fuse,kernel")]
    #[arg(ignore_case = true)]
    pub backend: Vec<Backend>,
}

#[derive(Args, Clone, Copy)]
pub(crate) struct Format {
    /// Report as JSON
    #[arg(long)]
    pub json: bool,
}

const OPTIONS_HELP: &str = r"Mount options, as kernel overlayfs takes them

lowerdir=TOP:BOTTOM[::DATA]  lowerdir+=DIR  datadir+=DIR  upperdir=DIR  workdir=DIR
redirect_dir=on|follow|nofollow|off  index=on|off  metacopy=on|off  xino=on|off|auto
userxattr  volatile  allow_other  ro  nosuid  nodev  noexec  noatime  sync  dirsync

An imported image under the folders: image=NAME  store=DIR

And as fuse-overlayfs takes them:
uidmapping=STORED:SHOWN:LENGTH[:...]  gidmapping=...  squash_to_root  squash_to_uid=ID
squash_to_gid=ID  xattr_permissions  static_nlink  noacl  noxattrs  fsync=0  ino32_t
timeout=SECONDS  oci_whiteouts=on|off

In a path, write a comma as \, and a colon as \:";
