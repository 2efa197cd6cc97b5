//! `plyfs run`.
//!
//! This process enters a mount namespace of its own, mounts the view over the top lower, serves it
//! on threads and supervises the command. Whatever ends it also ends the mount.

mod child;
mod namespace;
mod scratch;
mod summary;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use plyfs_overlay::Config;

use crate::backend::{self, Backend, Mounted};
use crate::cli::RunArgs;
use crate::mounts::{self, IfBusy};
use crate::{layers, output, server};
use child::{Inheritance, Start};
use scratch::Scratch;

/// The exit status when plyfs itself fails, as with env(1) and timeout(1).
pub(crate) const OWN_FAILURE: u8 = 125;
/// How long the command's background processes get to leave the view.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn run(args: &RunArgs) -> Result<ExitCode> {
    let here = env::current_dir().context("cannot find the current folder")?;
    let mut config = layers::configure(&args.overlay)?;
    if config.lowers.is_empty() {
        config.lowers.push(here.clone());
    }
    let (asked, mut config) = (&config, config.checked()?);

    let inheritance = Inheritance::capture()?;
    namespace::enter()?;
    // A mount over / would show to nobody, so that view is mounted aside and becomes the root.
    let whole_system = config.lowers[0] == Path::new("/");
    let discard = config.upper.is_none();
    let scratch = (discard || whole_system).then(|| Scratch::outside(&config));
    let scratch = scratch.transpose()?;
    if let Some(scratch) = scratch.as_ref().filter(|_| discard) {
        config = scratch.with_upper(asked)?;
    }
    let start = Start {
        root: match scratch.as_ref().filter(|_| whole_system) {
            Some(scratch) => Some(scratch.mountpoint()?),
            None => None,
        },
        folder: start_folder(here, &config),
    };

    let status = run_in_view(args, &config, &start, inheritance)?;
    // The command's status matters more than the list.
    if let Err(error) = summary::print(&config, discard, args.json) {
        output::note(format_args!("{error:#}"));
    }
    drop(scratch);
    Ok(child::pass_on(status))
}

/// The current folder if the view covers it, or else the view's root.
fn start_folder(here: PathBuf, config: &Config) -> PathBuf {
    let top = &config.lowers[0];
    let device = |path| plyfs_kernel_overlay::MountEntry::device_of(path).ok();
    match here.starts_with(top) && device(&here) == device(top) {
        true => here,
        false => top.clone(),
    }
}

fn run_in_view(
    args: &RunArgs,
    config: &Config,
    start: &Start,
    inheritance: Inheritance,
) -> Result<ExitStatus> {
    let mountpoint = start.root.as_ref().unwrap_or(&config.lowers[0]);
    let (finished, served) = mpsc::channel();
    let (backend, _claim) = match backend::mount(&args.overlay.backend, config, mountpoint)? {
        Mounted::Kernel(claim) => {
            drop(finished);
            (Backend::Kernel, Some(claim))
        }
        Mounted::Fuse(server) => {
            server::spawn("serve", move || drop(finished.send(server.serve(None))))?;
            (Backend::Fuse, None)
        }
    };
    let status = (start.root.as_deref())
        .map_or(Ok(()), namespace::share_kernel_folders)
        .and_then(|()| child::supervise(&args.command, start, inheritance));

    mounts::unmount(mountpoint, backend, IfBusy::Detach)?;
    match served.recv_timeout(PATIENCE) {
        Ok(served) => served?,
        Err(RecvTimeoutError::Disconnected) => {}
        Err(RecvTimeoutError::Timeout) => {
            output::note("the command left processes running in the view, which they now lose");
        }
    }
    status
}
