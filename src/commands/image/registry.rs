//! `plyfs image pull` and `push`, and the flags of all that reaches a registry.

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgAction, Args};
use plyfs_image_store::{Platform, Store, Transfer};

use super::progress::Bars;
use crate::output::Format;

#[derive(Args)]
pub(crate) struct RegistryArgs {
    /// With =false, accept any certificate of a registry, and plain HTTP [default: true, unless
    /// registries.conf calls it insecure]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub tls_verify: Option<bool>,
    /// Registry passwords [default: those of `podman login` and `docker login`]
    #[arg(long, value_name = "FILE")]
    pub authfile: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct PullArgs {
    /// [HOST/]NAME[:TAG|@DIGEST], which is also what the image is called here
    reference: String,
    /// The image to take, of several [default: Linux on this machine's architecture]
    #[arg(long, value_name = "OS/ARCH[/VARIANT]")]
    platform: Option<Platform>,
    #[command(flatten)]
    registry: RegistryArgs,
}

#[derive(Args)]
pub(super) struct PushArgs {
    /// The stored image
    name: String,
    /// HOST/NAME[:TAG] [default: the image's name]
    reference: Option<String>,
    #[command(flatten)]
    registry: RegistryArgs,
}

impl RegistryArgs {
    /// Calls `run`, and shows its progress.
    pub(super) fn transfer<T>(
        &self,
        platform: Option<&Platform>,
        run: impl FnOnce(&Transfer<'_>) -> T,
    ) -> T {
        let bars = Bars::default();
        let (show, mut how) = (|progress| bars.show(progress), Transfer::default());
        (how.insecure, how.always_verify) =
            (self.tls_verify == Some(false), self.tls_verify == Some(true));
        (how.auth_file, how.platform) = (self.authfile.clone(), platform.cloned());
        how.progress = Some(&show);
        run(&how)
    }
}

#[cfg(feature = "registry")]
pub(super) fn pull(store: &Store, args: &PullArgs, format: Format) -> Result<()> {
    let PullArgs { reference, platform, registry } = args;
    let pulled = registry.transfer(platform.as_ref(), |how| store.pull(reference, how));
    let pulled = anyhow::Context::with_context(pulled, || format!("cannot pull {reference:?}"))?;
    let (image, source) = (&pulled.image, &pulled.source);
    let layers = crate::output::count(image.layers, "layer");
    let text = format!("pulled {} from {source}: {layers}, {} new\n", image.name, image.new_layers);
    crate::output::print(format, &pulled, text)
}

#[cfg(feature = "registry")]
pub(super) fn push(store: &Store, args: &PushArgs, format: Format) -> Result<()> {
    let (name, reference) = (&args.name, args.reference.as_ref().unwrap_or(&args.name));
    let pushed = args.registry.transfer(None, |how| store.push(name, reference, how));
    let pushed = anyhow::Context::with_context(pushed, || format!("cannot push to {reference:?}"))?;
    let text = format!(
        "pushed {} as {}: {}, {} mounted, {} sent ({})\n",
        pushed.reference,
        pushed.digest,
        crate::output::count(pushed.layers, "layer"),
        pushed.mounted_layers,
        pushed.sent_layers,
        indicatif::HumanBytes(pushed.sent_bytes)
    );
    crate::output::print(format, &pushed, text)
}

#[cfg(not(feature = "registry"))]
pub(super) use {unbuilt as pull, unbuilt as push};

#[cfg(not(feature = "registry"))]
pub(super) fn unbuilt<T>(_: &Store, _: &T, _: Format) -> Result<()> {
    anyhow::bail!("this plyfs was built without the `registry` feature")
}
