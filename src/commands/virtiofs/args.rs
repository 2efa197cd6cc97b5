//! The arguments of `plyfs virtiofs`, which are virtiofsd's where they mean the same.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use plyfs_virtiofs::Options;
use plyfs_virtiofs::device::{Settings, Tag};

use crate::amount::amount;
use crate::args::OverlayArgs;
use crate::output::Format;

#[derive(Args)]
pub(crate) struct VirtiofsArgs {
    /// Where to listen for the VMM
    #[arg(
        long,
        visible_alias = "socket-path",
        value_name = "PATH",
        required_unless_present = "fd"
    )]
    pub socket: Option<PathBuf>,
    /// Listen on this inherited socket instead
    #[arg(long, conflicts_with = "socket", value_parser = value_parser!(i32).range(3..))]
    pub fd: Option<i32>,
    /// The name to mount, for a VMM that asks the device; QEMU has a tag= of its own
    #[arg(long)]
    pub tag: Option<Tag>,
    #[command(flatten)]
    pub overlay: OverlayArgs,
    /// What the guest may cache
    #[arg(long, ignore_case = true, default_value = "always")]
    pub cache: Cache,
    /// Threads for requests that may take long; 0 serves each queue in order
    #[arg(long, value_name = "N", default_value_t = Settings::default().threads as u16)]
    #[arg(value_parser = value_parser!(u16).range(..=1024))]
    pub thread_pool_size: u16,
    /// How many files the guest may hold at once
    #[arg(long, value_name = "N", default_value_t = Options::default().max_nodes)]
    #[arg(value_parser = amount)]
    pub max_nodes: u64,
    /// How the server confines itself
    #[arg(long, ignore_case = true, default_value = "auto")]
    pub sandbox: Sandbox,
    /// Always on.
    #[arg(long = "xattr", hide = true)]
    _xattr: bool,
    /// Always on.
    #[arg(long = "posix-acl", hide = true)]
    _posix_acl: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Cache {
    /// Everything, for ever
    Always,
    /// Names and attributes for a second, and data until the next open
    Auto,
    /// Names and attributes, and no data
    Metadata,
    /// Nothing
    #[value(alias = "none")]
    Never,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Sandbox {
    /// With Landlock and seccomp, as far as the kernel has them
    #[value(aliases = ["namespace", "chroot"])]
    Auto,
    /// Not at all
    None,
}

impl VirtiofsArgs {
    pub(super) fn options(&self) -> Options {
        let mut options = Options::default();
        options.max_nodes = self.max_nodes;
        options.cache = match self.cache {
            Cache::Always => plyfs_virtiofs::Cache::Always,
            Cache::Auto => plyfs_virtiofs::Cache::Auto,
            Cache::Metadata => plyfs_virtiofs::Cache::Metadata,
            Cache::Never => plyfs_virtiofs::Cache::Never,
        };
        options
    }

    pub(super) fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        (settings.tag, settings.threads) = (self.tag.clone(), self.thread_pool_size.into());
        settings
    }
}
