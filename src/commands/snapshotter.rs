//! `plyfs snapshotter`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::image::{Limit, RegistryArgs, cache_limit};
use crate::output::Format;

#[derive(Args)]
pub(crate) struct SnapshotterArgs {
    /// The socket for containerd, which only this user and root can use
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Where snapshots and images are kept [default: $PLYFS_STORE, or plyfs in your data folder]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    /// Keep lazily pulled images within this space; 0 fetches only what is read
    #[arg(long, value_name = "SIZE", value_parser = cache_limit, default_value = "none")]
    cache_size: Limit,
    /// Serve Prometheus metrics at http://HOST:PORT/metrics [default: off]
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    metrics: Option<SocketAddr>,
    /// Pull lazily only from this registry, namespace or repository; repeat it for more
    #[arg(long, value_name = "HOST[/PATH]", value_delimiter = ',', value_parser = place)]
    lazy_from: Vec<String>,
    #[command(flatten)]
    registry: RegistryArgs,
    #[command(flatten)]
    format: Format,
}

/// As in Prometheus's own programs, `:PORT` means every address of the machine.
fn address(text: &str) -> Result<SocketAddr, String> {
    let whole = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.into() };
    let first = whole.to_socket_addrs().ok().and_then(|mut all| all.next());
    first.ok_or_else(|| "give a host and a port, such as 127.0.0.1:9334".into())
}

fn place(text: &str) -> Result<String, &'static str> {
    let place = text.split_once("://").map_or(text, |(_, rest)| rest).trim_end_matches(['/', '*']);
    let path = place.split_once('/').map_or("", |(_, path)| path);
    match place.is_empty() || place.contains('*') || path.contains([':', '@']) {
        true => Err("give the start of images' names with no tag, such as registry.example/team"),
        false => Ok(place.into()),
    }
}

#[cfg(all(target_os = "linux", feature = "registry"))]
pub(crate) fn snapshotter(args: SnapshotterArgs) -> Result<()> {
    use anyhow::Context;
    use plyfs_snapshotter::{Registries, Settings};

    let SnapshotterArgs { socket, store, cache_size, metrics, lazy_from, registry, format } = args;
    let Limit(cache_limit) = cache_size;
    // As the tools of Kubernetes write it.
    let path_in_url = socket.to_str().and_then(|socket| socket.strip_prefix("unix://"));
    let socket = path_in_url.map_or(socket.clone(), PathBuf::from);
    let auth_file = registry.authfile.map(|file| {
        std::fs::File::open(&file)
            .and_then(|_| std::path::absolute(&file))
            .with_context(|| format!("cannot read the --authfile {file:?}"))
    });
    let (tls_verify, auth_file) = (registry.tls_verify, auth_file.transpose()?);
    let registries = Registries { trusted: lazy_from, tls_verify, auth_file };
    let store = plyfs_image_store::Store::open(store.as_deref())?;
    let places = [socket.as_path(), store.path()].map(crate::output::lossy);
    let announce = |metrics: Option<SocketAddr>| {
        let report =
            serde_json::json!({ "socket": places[0], "store": places[1], "metrics": metrics });
        crate::output::print(format, &report, "")
    };
    plyfs_snapshotter::run(Settings { socket, store, registries, cache_limit, metrics }, announce)
}

#[cfg(not(all(target_os = "linux", feature = "registry")))]
pub(crate) fn snapshotter(_: SnapshotterArgs) -> Result<()> {
    anyhow::bail!("the snapshotter needs Linux, and a plyfs built with the `registry` feature")
}
