//! `plyfs run`.
//!
//! This process enters a mount namespace of its own, mounts the view over the top lower, serves it
//! on threads and supervises the command. Whatever ends it also ends the mount.
//!
//! macOS has no such namespace, so the portable form mounts the view on a temporary folder.

mod apply;
mod child;
#[cfg(target_os = "linux")]
mod image_mounts;
mod image_root;
#[cfg(target_os = "linux")]
mod linux_child;
mod memory;
#[cfg_attr(target_os = "macos", path = "no_namespace.rs")]
mod namespace;
mod plain_child;
mod scratch;
mod step;
#[cfg(target_os = "linux")]
mod subordinate;
mod summary;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use plyfs_overlay::{ChangeSet, Config, PORTABLE, is_real_root};

use crate::backend::{self, Backend, Mounted};
use crate::cli::RunArgs;
use crate::mounts::{self, IfBusy};
use crate::{layers, output, server};
use child::{Inheritance, Start};
pub(crate) use memory::Memory;
pub(crate) use namespace::enter as enter_namespace;
use scratch::Scratch;
use step::Step;
use summary::Fate;

/// The exit status when plyfs itself fails, as with env(1) and timeout(1).
pub(crate) const OWN_FAILURE: u8 = 125;
/// How long the command's background processes get to leave the view.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn run(args: &RunArgs) -> Result<ExitCode> {
    let here = env::current_dir().context("cannot find the current folder")?;
    let mut asked = layers::configure(&args.overlay)?;
    refuse_linux_features(args, &asked)?;
    let image = layers::find_image(&mut asked)?;
    if asked.lowers.is_empty() && image.is_none() {
        asked.lowers.push(here.clone());
    }
    ensure!(
        !args.apply || !asked.lowers.is_empty(),
        "an image cannot change, so --apply needs a --lower folder above it"
    );
    ensure!(
        args.memory.memory.is_none() || asked.upper.is_none(),
        "both --memory and -o upperdir= were given; use one of them"
    );
    asked.volatile &= !args.apply;
    let command = match &image {
        Some(image) => image_root::command(image, &args.command)?,
        None if args.command.is_empty() => bail!("no command was given; name one after `--`"),
        None => args.command.clone(),
    };
    // With the caller's own rights, which the namespace widens.
    let mut config = asked.checked()?;
    let step = Step::plan(args, &command, &config)?;

    let inheritance = Inheritance::capture()?;
    if !PORTABLE {
        namespace::enter(image.is_some())?;
    }
    // A mount over / would show to nobody, so that view is mounted aside and becomes the root.
    let is_aside = PORTABLE
        || image.is_some()
        || config.lowers.first().is_some_and(|top| top == Path::new("/"));
    let discard = config.upper.is_none();
    let scratch = (discard || is_aside).then(|| Scratch::outside(&config, args.memory));
    let mut scratch = scratch.transpose()?;
    if let Some(scratch) = scratch.as_ref().filter(|_| discard) {
        config = scratch.with_upper(&asked)?;
        config.volatile = !args.apply;
    }
    let root = scratch.as_ref().filter(|_| is_aside).map(|scratch| scratch.folder(scratch::VIEW));
    let root = root.transpose()?;
    let mountpoint = root.clone().unwrap_or_else(|| config.lowers[0].clone());
    let (start, network_files) = match image.as_ref().zip(scratch.as_ref()) {
        Some((image, scratch)) => {
            image_root::prepare(image, scratch, &mut config)?;
            (image_root::start(image, root), Some(scratch.folder("network")?))
        }
        None => (start_in_folders(here, &config, root)?, None),
    };
    let furnish = |root: &Path| match &network_files {
        #[cfg(target_os = "linux")]
        Some(folder) => image_mounts::furnish(root, folder, &config),
        _ => namespace::share_kernel_folders(root),
    };

    let started = args.apply.then(apply::starting_time);
    let status = run_in_view(args, &config, &mountpoint, || {
        start.root.as_deref().map_or(Ok(()), furnish)?;
        child::supervise(&command, &start, inheritance)
    })?;
    config.upper.iter().for_each(|upper| args.memory.explain(upper, !status.success()));
    if let Some(step) = step {
        step.finish(status, &config, args.json)?;
    } else if let Some(started) = started.filter(|_| status.success()) {
        let changes = apply::apply(&config, started, scratch.as_mut().filter(|_| discard))?;
        summary::print(&changes, Fate::Applied, args.json);
    } else {
        let fate = config.upper.as_deref().filter(|_| !discard).map_or(Fate::Discarded, Fate::Kept);
        match ChangeSet::open(&config).and_then(|set| set.list()) {
            Ok(changes) => summary::print(&changes.into(), fate, args.json),
            // The command's status matters more than the list.
            Err(error) => output::note(format_args!("cannot list the changes: {error}")),
        }
    }
    drop(scratch);
    Ok(child::pass_on(status))
}

fn refuse_linux_features(args: &RunArgs, asked: &Config) -> Result<()> {
    ensure!(
        !PORTABLE || asked.image_name.is_none(),
        "run --image needs Linux; `plyfs mount --image` shows an image's files, and \
         `plyfs vm-disk` gives it to a VM"
    );
    ensure!(
        !PORTABLE || args.memory.memory.is_none(),
        "--memory needs Linux; give --upper a folder on a RAM disk instead"
    );
    Ok(())
}

/// In the current folder if the view covers it, or else in the view's root. `aside` is where the
/// view is mounted, if not on its top lower.
fn start_in_folders(here: PathBuf, config: &Config, aside: Option<PathBuf>) -> Result<Start> {
    let top = &config.lowers[0];
    let device = |path| plyfs_kernel_overlay::MountEntry::device_of(path).ok();
    let is_covered = here.starts_with(top) && device(&here) == device(top);
    let folder = if is_covered { here } else { top.clone() };
    Ok(match aside {
        Some(view) if PORTABLE => {
            let folder = view.components().chain(folder.strip_prefix(top)?.components()).collect();
            Start { root: None, folder, environment: None }
        }
        root => Start { root, folder, environment: None },
    })
}

fn run_in_view(
    args: &RunArgs,
    config: &Config,
    mountpoint: &Path,
    command: impl FnOnce() -> Result<ExitStatus>,
) -> Result<ExitStatus> {
    let (finished, served) = mpsc::channel();
    let (backend, _claim) = match backend::mount(&args.overlay.backend, config, mountpoint)? {
        Mounted::Kernel(claim) => {
            drop(finished);
            (Backend::Kernel, Some(claim))
        }
        Mounted::Fuse(server) => {
            let stores_owners = config.image.is_some() && !is_real_root();
            server::spawn("serve", move || {
                if let Some(Err(error)) = stores_owners.then(namespace::give_up_chown) {
                    tracing::warn!("symlinks may get subordinate owners: {error}");
                }
                drop(finished.send(server.serve(None)));
            })?;
            (Backend::Fuse, None)
        }
    };
    let status = command();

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
