//! `plyfs image`.

mod progress;
mod registry;
mod text;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use plyfs_image_store::{CacheLimits, Platform, Store};

use self::registry::{FetcherArgs, PullArgs, PushArgs};
pub(super) use self::registry::{Limit, RegistryArgs, cache_limit};
use super::changes::Report;
use crate::amount::amount;
use crate::output::{self, Format, count};

#[derive(Args)]
pub(crate) struct ImageArgs {
    #[command(subcommand)]
    action: Action,
    /// The image store [default: $PLYFS_STORE, or plyfs in your data folder]
    #[arg(long, global = true, value_name = "DIR")]
    store: Option<PathBuf>,
    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Get an image from a registry
    #[command(after_help = "Example:\n  plyfs image pull docker.io/library/debian:12")]
    Pull(PullArgs),
    /// Send an image to a registry, without the layers that it has
    #[command(after_help = "Example:\n  plyfs image push app:v2 registry.example/team/app:v2")]
    Push(PushArgs),
    /// Fetch the rest of lazily pulled images; plyfs starts this itself
    #[command(hide = true)]
    Fetcher(FetcherArgs),
    /// Store an image, ready to be mounted
    #[command(after_help = "Examples:
  plyfs image import docker://debian:12 debian
  plyfs image import oci:images:v2 app:v2
  plyfs image import rootfs.tar.gz base")]
    Import {
        /// docker://REFERENCE, oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE, dir:FOLDER,
        /// tar:FILE, or a path to any of these
        source: OsString,
        /// What to call it; an image of that name is replaced
        name: String,
        /// The image to take, of several [default: Linux on this machine's architecture]
        #[arg(long, value_name = "OS/ARCH[/VARIANT]")]
        platform: Option<Platform>,
        #[command(flatten)]
        registry: RegistryArgs,
    },
    /// Write an image to a layout, an archive or a registry
    #[command(after_help = "Examples:
  plyfs image export app:v2 oci:images:v2
  plyfs image export app:v2 docker://registry.example/team/app:v2")]
    Export {
        /// The stored image
        name: String,
        /// docker://REFERENCE, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE[:NAME]
        destination: OsString,
        #[command(flatten)]
        registry: RegistryArgs,
    },
    /// Show the stored images, and the space that they take and share
    #[command(alias = "ls", after_help = "Example:\n  plyfs image list --json")]
    List,
    /// Show an image's ID, configuration and layers
    #[command(after_help = "Example:\n  plyfs image inspect app:v2 --json | jq .config.Env")]
    Inspect {
        /// The stored image
        name: String,
    },
    /// Show the steps that made an image, latest first
    #[command(after_help = "Example:\n  plyfs image history app:v2")]
    History {
        /// The stored image
        name: String,
    },
    /// List the files that an image changes in another
    #[command(after_help = "Example:\n  plyfs image diff app:v2 app:v1")]
    Diff {
        /// The image with the changes
        name: String,
        /// The image to compare it with
        other: String,
    },
    /// Give an image one more name
    #[command(after_help = "Example:\n  plyfs image tag app:v2 app:stable")]
    Tag {
        /// The stored image
        name: String,
        /// Its new name; an image of that name is replaced
        new: String,
    },
    /// Forget images; `prune` then frees their space
    #[command(alias = "rm", after_help = "Example:\n  plyfs image remove app:v1 app:v2")]
    Remove {
        /// The stored images
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Free the layers that no image, cached step, mount or VM disk uses
    #[command(after_help = "Example:\n  plyfs image prune --cache-size 10G --cache-age 2w")]
    Prune {
        /// Keep the cached steps that were used last, in at most this much space; 0 keeps none
        #[arg(long, value_name = "SIZE", value_parser = cache_size)]
        cache_size: Option<u64>,
        /// Remove the cached steps that were not used for this long, such as 12h or 7d
        #[arg(long, value_name = "AGE", value_parser = cache_age)]
        cache_age: Option<Duration>,
    },
}

/// What a shell reports for a program that SIGPIPE ended.
const READER_LEFT: u8 = 141;

pub(crate) fn image(args: &ImageArgs) -> Result<ExitCode> {
    let (store, format) = (Store::open(args.store.as_deref())?, Format { json: args.json });
    match &args.action {
        Action::Pull(args) => registry::pull(&store, args, format),
        Action::Push(args) => registry::push(&store, args, format),
        Action::Fetcher(args) => registry::fetcher(&store, args, format),
        Action::Import { source, name, platform, registry } => {
            let image = registry
                .transfer(platform.as_ref(), |how| store.import(source, name, how))
                .with_context(|| format!("cannot import {source:?}"))?;
            let (name, layers) = (&image.name, count(image.layers, "layer"));
            let text = format!("imported {name}: {layers}, {} new\n", image.new_layers);
            output::print(format, &image, text)
        }
        Action::Export { name, destination, registry } => {
            let to_stdout = destination.to_string_lossy().split(':').nth(1) == Some("/dev/stdout");
            ensure!(!(to_stdout && args.json), "the archive goes to stdout, so leave out --json");
            let image = match registry.transfer(None, |how| store.export(name, destination, how)) {
                // Quietly, but half an archive is no success.
                Err(error) if to_stdout && error.kind() == ErrorKind::BrokenPipe => {
                    return Ok(READER_LEFT.into());
                }
                done => done.with_context(|| format!("cannot export to {destination:?}"))?,
            };
            // No text: the archive itself may be going to stdout.
            output::print(format, &image, "")
        }
        Action::List => {
            let images = store.list()?;
            output::print(format, &images, text::list(&images))
        }
        Action::Inspect { name } => {
            let image = store.inspect(name)?;
            output::print(format, &image, text::details(&image))
        }
        Action::History { name } => {
            let entries = store.history(name)?;
            output::print(format, &entries, text::history(&entries))
        }
        Action::Diff { name, other } => {
            Report::of(&store.compare(name, other)?.into()).print(format)
        }
        Action::Tag { name, new } => output::print(format, &store.tag(name, new)?, ""),
        Action::Remove { names } => {
            let outcomes: Vec<_> = names.iter().map(|name| store.remove(name)).collect();
            let mut errors = outcomes.into_iter().filter_map(Result::err).collect::<Vec<_>>();
            let last = errors.pop();
            errors.iter().for_each(output::note);
            last.map_or(Ok(()), Err)?;
            let text =
                format!("removed {}; `plyfs image prune` frees the space\n", names.join(", "));
            output::print(format, &serde_json::json!({ "removed": names }), text)
        }
        Action::Prune { cache_size, cache_age } => {
            let mut limits = CacheLimits::default();
            (limits.bytes, limits.age) = (*cache_size, *cache_age);
            let pruned = store.prune_with(limits).context("cannot prune")?;
            output::print(format, &pruned, text::pruned(&pruned))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

/// Unlike other sizes, it may be 0.
fn cache_size(text: &str) -> Result<u64, &'static str> {
    let number = text.trim_end_matches(char::is_alphabetic).trim();
    let bytes = if number.parse() == Ok(0.0) { Ok(0) } else { amount(text) };
    bytes.map_err(|_| "give a number, perhaps with K, M, G or T")
}

fn cache_age(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text).map_err(|_| "give a number with a unit, such as 12h, 7d or 2w")
}
