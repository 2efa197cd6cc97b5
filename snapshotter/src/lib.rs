//! containerd's snapshot service, for its `proxy_plugins`. Not a stable interface.
//!
//! A *local* snapshot is a folder into which containerd unpacks a layer, or a container writes. A
//! *remote* one stands for the lowest layers of an image that plyfs pulls lazily. Either way, a
//! container's root is a kernel overlay that containerd mounts.
#![cfg(target_os = "linux")]

mod api;
mod catalog;
mod cleanup;
mod error;
mod filter;
mod folder;
mod images;
mod labels;
mod listen;
mod lower;
mod metrics;
mod mounts;
mod record;
mod snapshots;
mod turns;

use std::fs::DirBuilder;
use std::net::{SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{self, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use plyfs_host::{Socket, sys};
use plyfs_image_store::Store;

use catalog::Catalog;
use images::Images;
pub use images::Registries;
use snapshots::Snapshots;

/// How a snapshotter runs.
#[derive(Debug)]
pub struct Settings {
    /// Where containerd connects.
    pub socket: PathBuf,
    /// Holds the snapshots and the lazy images.
    pub store: Store,
    /// For lazy pulls.
    pub registries: Registries,
    /// The most bytes of lazy layers to keep.
    pub cache_limit: Option<u64>,
    /// Where Prometheus connects.
    pub metrics: Option<SocketAddr>,
}

/// Serves until a signal asks it to stop. The running program must be `plyfs`. Once it listens, it
/// calls `announce` with the address of the metrics.
pub fn run(settings: Settings, announce: impl Fn(Option<SocketAddr>) -> Result<()>) -> Result<()> {
    let Settings { socket, store, registries, cache_limit, metrics } = settings;
    let signals = sys::stop_signals();
    signals.thread_block()?;
    sys::raise_descriptor_limit()?;
    let root = store.snapshots_folder()?.canonicalize()?;
    ensure!(
        mounts::can_name(&root),
        "containerd cannot mount {root:?}; give a --store in UTF-8, without any of , : \\ \""
    );
    let catalog = Catalog::open(&root).with_context(|| format!("cannot use {root:?}"))?;
    let metrics = metrics.map(|address| {
        TcpListener::bind(address).with_context(|| format!("cannot serve metrics on {address}"))
    });
    let metrics = metrics.transpose()?;
    let listener = bind(&socket).with_context(|| format!("cannot listen on {socket:?}"))?;
    // This also resumes fetching after a reboot. On a full disk, containerd needs us to make room.
    if let Err(error) = store.set_cache_limit(cache_limit) {
        tracing::error!("the cache keeps its earlier limit: {error}");
    }
    // Found now, so that after an upgrade it names the new program and not a deleted one.
    let program = env::current_exe().context("cannot find this program")?;
    let images = Images::new(store, registries);
    let snapshots = Arc::new(Snapshots { catalog: catalog.into(), images, program });
    let after_crash = snapshots.clone();
    plyfs_server::spawn("cleanup", move || {
        if let Err(error) = after_crash.clean_up() {
            tracing::error!("{}", error.message);
        }
    })?;
    announce(metrics.as_ref().map(TcpListener::local_addr).transpose()?)?;
    tell_systemd().context("cannot reach $NOTIFY_SOCKET")?;
    tracing::info!("serving the snapshots in {root:?} on {socket:?}");
    Ok(listen::serve(&snapshots, (listener, metrics), move || _ = signals.wait())?)
}

fn bind(path: &Path) -> io::Result<Socket> {
    let path = std::path::absolute(path)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
    Socket::bind(&path)
}

/// Says that containerd may start.
fn tell_systemd() -> io::Result<()> {
    let Some(name) = env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.as_bytes() {
        [b'@', name @ ..] => net::SocketAddr::from_abstract_name(name),
        _ => net::SocketAddr::from_pathname(name),
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address?).map(drop)
}
