//! `plyfs image`.

use std::ffi::OsString;
use std::fmt::Write;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Args, Subcommand};
use indicatif::HumanBytes;
use plyfs_image_store::{Platform, Store, Summary, Transfer};

use super::image_progress::Bars;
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
    /// Forget images; `prune` then frees their space
    #[command(alias = "rm", after_help = "Example:\n  plyfs image remove app:v1 app:v2")]
    Remove {
        /// The stored images
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Free the layers that no image, mount or VM disk uses
    #[command(after_help = "Example:\n  plyfs image prune")]
    Prune,
}

#[derive(Args)]
struct RegistryArgs {
    /// With =false, accept any certificate of a registry, and plain HTTP
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, default_value_t = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    tls_verify: bool,
    /// Registry passwords [default: those of `podman login` and `docker login`]
    #[arg(long, value_name = "FILE")]
    authfile: Option<PathBuf>,
}

/// What a shell reports for a program that SIGPIPE ended.
const READER_LEFT: u8 = 141;

pub(crate) fn image(args: &ImageArgs) -> Result<ExitCode> {
    let (store, format) = (Store::open(args.store.as_deref())?, Format { json: args.json });
    match &args.action {
        Action::Import { source, name, platform, registry } => {
            let image = transfer(registry, platform, |how| store.import(source, name, how))
                .with_context(|| format!("cannot import {source:?}"))?;
            let (name, layers) = (&image.name, count(image.layers, "layer"));
            let text = format!("imported {name}: {layers}, {} new\n", image.new_layers);
            output::print(format, &image, text)
        }
        Action::Export { name, destination, registry } => {
            let to_stdout = destination.to_string_lossy().split(':').nth(1) == Some("/dev/stdout");
            ensure!(!(to_stdout && args.json), "the archive goes to stdout, so leave out --json");
            let image = match transfer(registry, &None, |how| store.export(name, destination, how))
            {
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
            output::print(format, &images, table(&images))
        }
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
        Action::Prune => {
            let pruned = store.prune().context("cannot prune")?;
            let (bytes, layers) = (HumanBytes(pruned.bytes), count(pruned.layers, "layer"));
            let kept = match pruned.in_use {
                0 => String::new(),
                images => format!("; kept {} still in use", count(images, "removed image")),
            };
            output::print(format, &pruned, format_args!("freed {bytes} in {layers}{kept}\n"))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

fn transfer<T>(
    registry: &RegistryArgs,
    platform: &Option<Platform>,
    run: impl FnOnce(&Transfer<'_>) -> T,
) -> T {
    let bars = Bars::default();
    let (show, mut how) = (|progress| bars.show(progress), Transfer::default());
    (how.insecure, how.auth_file) = (!registry.tls_verify, registry.authfile.clone());
    how.platform = platform.clone();
    how.progress = Some(&show);
    run(&how)
}

fn table(images: &[Summary]) -> String {
    if images.is_empty() {
        return "no images\n".into();
    }
    let mut rows = vec![["NAME", "ID", "PLATFORM", "LAYERS", "SIZE", "SHARED"].map(String::from)];
    rows.extend(images.iter().map(|image| {
        let id = image.id.trim_start_matches("sha256:").chars().take(12).collect();
        let [size, shared] = [image.bytes, image.shared_bytes].map(|n| HumanBytes(n).to_string());
        [
            image.name.clone(),
            id,
            image.platform.clone(),
            image.layers.len().to_string(),
            size,
            shared,
        ]
    }));
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let [names, platforms] = [0, 2].map(|column| widest(column).unwrap_or(0));
    rows.iter().fold(String::new(), |mut text, [name, id, platform, layers, size, shared]| {
        let _ = writeln!(
            text,
            "{name:names$}  {id:12}  {platform:platforms$}  {layers:>6}  {size:>11}  {shared:>11}"
        );
        text
    })
}
