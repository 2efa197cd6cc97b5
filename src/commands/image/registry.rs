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
    /// Return once the image can be used, and fetch its files when they are read or in the background
    #[arg(long)]
    lazy: bool,
    /// From now on, keep the store's lazily pulled images within this space; 0 fetches only what is
    /// read, and none lifts the limit
    #[arg(long, value_name = "SIZE", requires = "lazy", value_parser = cache_limit)]
    cache_size: Option<Limit>,
    #[command(flatten)]
    registry: RegistryArgs,
}

#[derive(Args)]
pub(super) struct PushArgs {
    /// The stored image
    name: String,
    /// HOST/NAME[:TAG] [default: the image's name]
    reference: Option<String>,
    /// Write the layers as eStargz, which `pull --lazy` can use before they have arrived
    #[arg(long)]
    lazy: bool,
    /// Put the files of this list first, as `plyfs run --record-reads` writes it
    #[arg(long, value_name = "FILE", requires = "lazy")]
    first: Option<PathBuf>,
    #[command(flatten)]
    registry: RegistryArgs,
}

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "registry"), expect(dead_code, reason = "only a pull sets it"))]
pub(crate) struct Limit(pub Option<u64>);

pub(crate) fn cache_limit(text: &str) -> Result<Limit, &'static str> {
    let is_none = text.eq_ignore_ascii_case("none");
    let bytes = (!is_none).then(|| super::cache_size(text)).transpose();
    bytes.map(Limit).map_err(|_| "give none or a number, perhaps with K, M, G or T")
}

#[derive(Args)]
pub(super) struct FetcherArgs {
    #[arg(long)]
    launched: bool,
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
    let PullArgs { reference, platform, lazy, cache_size, registry } = args;
    let pulled = registry.transfer(platform.as_ref(), |how| match lazy {
        true => {
            let image = plyfs_image_store::RemoteImage::find(reference, how)?;
            cache_size.map_or(Ok(()), |Limit(bytes)| store.set_cache_limit(bytes))?;
            store.pull_lazily(image, reference, how)
        }
        false => store.pull(reference, how),
    });
    let pulled = anyhow::Context::with_context(pulled, || format!("cannot pull {reference:?}"))?;
    let (image, source) = (&pulled.image, &pulled.source);
    let layers = crate::output::count(image.layers, "layer");
    note_whole(&pulled.whole_layers, "was pulled whole");
    let later = if *lazy { format!(", {} lazy", pulled.lazy_layers) } else { String::new() };
    let (name, new) = (&image.name, image.new_layers);
    let text = format!("pulled {name} from {source}: {layers}, {new} new{later}\n");
    crate::output::print(format, &pulled, text)
}

#[cfg(feature = "registry")]
pub(super) fn push(store: &Store, args: &PushArgs, format: Format) -> Result<()> {
    let (name, reference) = (&args.name, args.reference.as_ref().unwrap_or(&args.name));
    let read = |list| {
        anyhow::Context::with_context(std::fs::read(list), || format!("cannot read {list:?}"))
    };
    let first = args.first.as_ref().map(read).transpose()?.unwrap_or_default();
    let pushed = args.registry.transfer(None, |how| match args.lazy {
        true => store.push_lazily(name, reference, &first, how),
        false => store.push(name, reference, how),
    });
    let pushed = anyhow::Context::with_context(pushed, || format!("cannot push to {reference:?}"))?;
    note_whole(&pushed.whole_layers, "has no table of contents");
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

#[cfg(feature = "registry")]
fn note_whole(layers: &[plyfs_image_store::WholeLayer], fate: &str) {
    for whole in layers {
        crate::output::note(format_args!("layer {} {fate}: {}", whole.layer, whole.reason));
    }
}

#[cfg(feature = "registry")]
pub(super) fn fetcher(store: &Store, args: &FetcherArgs, _: Format) -> Result<()> {
    Ok(if args.launched { store.run_fetcher() } else { store.launch_fetcher() }?)
}

#[cfg(not(feature = "registry"))]
pub(super) use {unbuilt as fetcher, unbuilt as pull, unbuilt as push};

#[cfg(not(feature = "registry"))]
pub(super) fn unbuilt<T>(_: &Store, _: &T, _: Format) -> Result<()> {
    anyhow::bail!("this plyfs was built without the `registry` feature")
}
