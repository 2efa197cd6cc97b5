//! LAYERS and TARGET: the arguments that many subcommands take.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use plyfs_overlay::Config;
use plyfs_server::{Backend, Target};
use plyfs_workspace::Selection;
use plyfs_workspace::named::Client;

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

impl OverlayArgs {
    /// Whether they name no layer and no option.
    pub(crate) fn is_empty(&self) -> bool {
        self.lower.is_empty()
            && self.options.is_empty()
            && self.image.is_none()
            && self.upper.is_none()
    }

    /// The configuration that they ask for, not yet checked.
    pub(crate) fn config(&self) -> Result<Config> {
        let mut config = Config::default();
        for options in &self.options {
            config.apply_options(options)?;
        }
        if !self.lower.is_empty() {
            ensure!(
                config.lowers.is_empty(),
                "both --lower and -o lowerdir= were given, so their order is unclear; use one of them"
            );
            config.lowers.clone_from(&self.lower);
        }
        if self.upper.is_some() {
            ensure!(
                config.upper.is_none(),
                "both --upper and -o upperdir= were given; use one of them"
            );
            config.upper.clone_from(&self.upper);
            config.create_upper = true;
        }
        if self.image.is_some() {
            ensure!(config.image_name.is_none(), "both --image and -o image= were given; use one");
            config.image_name.clone_from(&self.image);
        }
        config.store = self.store.clone().or(config.store);
        Ok(config)
    }
}

#[derive(Args)]
#[command(mut_arg("backend", |arg| arg.hide(true)))]
#[command(mut_arg("upper", |arg| arg.help("The writable layer, which holds the changes")))]
pub(crate) struct TargetArgs {
    #[command(flatten)]
    pub layers: OverlayArgs,
    /// A live mount, instead of layers
    #[arg(conflicts_with_all = ["lower", "upper", "options", "image"])]
    pub mountpoint: Option<PathBuf>,
}

impl TargetArgs {
    pub(crate) fn find(&self) -> Result<Target> {
        let target = self.find_any()?;
        let lacks_upper = matches!(&target, Target::Layers(config) if config.upper.is_none());
        ensure!(!lacks_upper, "name a mountpoint, or layers with --lower and --upper");
        Ok(target)
    }

    /// Also layers without an upper.
    pub(crate) fn find_any(&self) -> Result<Target> {
        match &self.mountpoint {
            Some(given) => Target::mounted_on(given),
            None => Target::of_layers(self.layers.config()?),
        }
    }
}

#[derive(Args)]
pub(crate) struct WorkspaceArg {
    /// A named workspace [default: $PLYFS_WORKSPACE]
    #[arg(short = 'W', long, value_name = "NAME")]
    pub workspace: Option<String>,
}

impl WorkspaceArg {
    pub(crate) fn name(&self) -> Option<String> {
        let exported = || std::env::var(Client::NAME_VARIABLE).ok().filter(|name| !name.is_empty());
        self.workspace.clone().or_else(exported)
    }

    pub(crate) fn open(&self) -> Result<Client> {
        Client::open(
            &self.name().context("name a workspace with -W; `plyfs workspace list` shows them")?,
        )
    }
}

/// A workspace, layers or a mount, and the paths that are meant in it.
#[derive(Args)]
#[command(mut_arg("workspace", |arg| arg.conflicts_with_all(["lower", "upper", "options", "image"])))]
pub(crate) struct ChangesArgs {
    #[command(flatten)]
    workspace: WorkspaceArg,
    #[command(flatten)]
    target: TargetArgs,
    /// Only these files and folders
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

/// What holds changes.
pub(crate) enum Holder {
    Workspace(Client),
    Overlay(Target),
}

impl ChangesArgs {
    pub(crate) fn find(&self) -> Result<(Holder, Selection)> {
        let TargetArgs { layers, mountpoint } = &self.target;
        ensure!(
            self.workspace.workspace.is_none() || mountpoint.is_none(),
            "both a workspace and a mountpoint were given; put paths after `--`"
        );
        if mountpoint.is_none() && layers.is_empty() {
            ensure!(
                self.workspace.name().is_some(),
                "name a workspace with -W, a mountpoint, or layers with --lower and --upper"
            );
            let client = self.workspace.open()?;
            let paths = Selection::parse(&self.paths, client.folder())?;
            return Ok((Holder::Workspace(client), paths));
        }
        let target = self.target.find().map_err(|error| {
            let name = mountpoint.as_ref().and_then(|given| given.to_str());
            match name.filter(|name| Client::open(name).is_ok()) {
                Some(name) => anyhow!("{error:#}; for the workspace, write -W {name}"),
                None => error,
            }
        })?;
        let paths = Selection::parse(&self.paths, &target.folder())?;
        Ok((Holder::Overlay(target), paths))
    }
}

pub(crate) const OPTIONS_HELP: &str = r"Mount options, as kernel overlayfs takes them

lowerdir=TOP:BOTTOM[::DATA]  lowerdir+=DIR  datadir+=DIR  upperdir=DIR  workdir=DIR
redirect_dir=on|follow|nofollow|off  index=on|off  metacopy=on|off  xino=on|off|auto
userxattr  volatile  allow_other  ro  nosuid  nodev  noexec  noatime  sync  dirsync

An imported image under the folders: image=NAME  store=DIR

And as fuse-overlayfs takes them:
uidmapping=STORED:SHOWN:LENGTH[:...]  gidmapping=...  squash_to_root  squash_to_uid=ID
squash_to_gid=ID  xattr_permissions  static_nlink  noacl  noxattrs  fsync=0  ino32_t
timeout=SECONDS  oci_whiteouts=on|off

In a path, write a comma as \, and a colon as \:";
