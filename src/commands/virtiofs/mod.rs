//! `plyfs virtiofs`.
//!
//! Everything that can be wrong with the input is found before the socket appears. The process has
//! one thread until a VMM connects: then it removes the socket, confines itself, and serves.

mod args;
mod kernel;
mod report;

use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use plyfs_host::sys;
use plyfs_overlay::{Config, StatOverride, is_real_root};
use plyfs_server::Backend;
use plyfs_virtiofs::Adapter;
use plyfs_virtiofs::device::{self, Socket};
use plyfs_workspace::layers::{self, Created};

use args::Sandbox;
pub(crate) use args::VirtiofsArgs;
use report::Reporter;

use crate::output;

pub(crate) fn virtiofs(args: &VirtiofsArgs) -> Result<()> {
    // First, while no descriptor of ours can have that number.
    let inherited = args.fd.map(adopt).transpose()?;
    let mut config = args.overlay.config()?;
    layers::find_image(&mut config)?;
    // A confined server could neither reach the fetcher nor write to the store.
    layers::finish_image(&mut config)?;
    let mut signals = sys::stop_signals();
    signals.add(Signal::SIGUSR1);
    signals.thread_block()?;
    let listen = || inherited.map_or_else(|| bind(args), Ok);
    if args.overlay.backend.first() == Some(&Backend::Kernel) {
        return kernel::export(args, &config, signals, listen);
    }
    if let Err(error) = become_root() {
        output::note(format_args!(
            "cannot enter a user namespace ({error}), so the guest sees your files under your own \
             id, and its root's symlinks are stored as files that only plyfs reads"
        ));
    }
    if !is_real_root() && !chooses_overrides(args) {
        config.stat_override = Some(StatOverride::Containers);
    }
    serve(args, &config.checked()?, signals, listen)
}

fn serve(
    args: &VirtiofsArgs,
    config: &Config,
    signals: SigSet,
    listen: impl FnOnce() -> Result<Socket>,
) -> Result<()> {
    let created = Created::missing_folders(config)?;
    plyfs_kernel_overlay::refuse_if_mounted(config)?;
    let overlay = Arc::new(layers::open(config)?);
    let socket = match listen() {
        Ok(socket) => socket,
        Err(error) => {
            // Its locks would keep the new folders from being removed.
            drop(overlay);
            return Err(error);
        }
    };
    created.keep();
    let adapter = Arc::new(Adapter::new(overlay.clone(), config, args.options()));
    let reporter = Reporter { overlay, requests: adapter.requests(), format: args.format };

    let pending = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?;
    while sys::wait_for_input(&pending, socket.listener())? {
        reporter.print()?;
        if signals.wait()? != Signal::SIGUSR1 {
            return Ok(());
        }
    }
    let listener = socket.listener().try_clone()?;
    drop((socket, pending));
    if args.sandbox != Sandbox::None {
        confine(config);
    }
    let on_signal = reporter.clone();
    plyfs_server::spawn("signals", move || {
        while let Ok(signal) = signals.wait() {
            let printed = on_signal.print().inspect_err(crate::log::fatal);
            if signal != Signal::SIGUSR1 {
                // Every change is safe against a crash, so none needs to be waited for.
                std::process::exit(printed.is_err().into());
            }
        }
    })?;
    device::serve(adapter, listener, &args.settings()).context("the virtiofs device failed")?;
    reporter.print()
}

fn bind(args: &VirtiofsArgs) -> Result<Socket> {
    let path = args.socket.as_deref().context("give --socket or --fd")?;
    Socket::bind(path).with_context(|| format!("cannot listen on {path:?}"))
}

fn adopt(fd: i32) -> Result<Socket> {
    sys::take_inherited(fd).and_then(Socket::adopt).with_context(|| format!("cannot use --fd {fd}"))
}

/// Makes a plain user the root of a user namespace. What the guest's root creates is then right as
/// it is, and no mode shuts the server out of its own files.
fn become_root() -> std::io::Result<()> {
    if rustix::process::geteuid().is_root() { Ok(()) } else { plyfs_sandbox::become_root() }
}

/// Whether the options say `xattr_permissions=0`, which a [`Config`] cannot tell from silence.
fn chooses_overrides(args: &VirtiofsArgs) -> bool {
    let mut probe = Config::default();
    probe.stat_override = Some(StatOverride::Containers);
    let valid = args.overlay.options.iter().all(|options| probe.apply_options(options).is_ok());
    valid && probe.stat_override != Some(StatOverride::Containers)
}

fn confine(config: &Config) {
    if let Err(error) = device::restrict_files(config) {
        output::note(format_args!(
            "file access is not confined to the layers, which needs Landlock and Linux 5.19: {error}"
        ));
    }
    if let Err(error) = device::restrict_system_calls() {
        output::note(format_args!("system calls are not confined, which needs seccomp: {error}"));
    }
}
