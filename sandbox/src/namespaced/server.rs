//! The process that serves the FUSE overlays of a view.
//!
//! It stays outside the namespaces, where it sees the real owners and has the user's other groups.

use std::fs::File;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use plyfs_fusefs::Mount;
use plyfs_kernel_overlay::refuse_if_mounted;
use plyfs_overlay::{ClientIds, Config, is_real_root};
use rustix::stdio::{dup2_stderr, dup2_stdout};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::channel::Channel;
use crate::keeper::ignore_job_control;
use crate::supervisor::Child;
use crate::{Failure, OpenOverlay, Sandbox, View, sys};

/// An error as it crosses to another process.
type Verdict = Result<(), String>;

pub(super) struct Server(Child);

impl Server {
    /// Also returns the line on which it waits for [`hand_over`].
    pub(super) fn fork(sandbox: &Sandbox<'_>, open: OpenOverlay) -> Result<(Self, Channel)> {
        let (to_server, to_builder) = Channel::pair()?;
        let mut to_server = Some(to_server);
        let child = Child::fork(|supervisor| {
            drop(to_server.take());
            ignore_job_control()?;
            let verdict = serve(sandbox, open, &to_builder).map_err(|error| format!("{error:#}"));
            // Whoever reads the command's output waits until these close.
            let null = File::options().write(true).open("/dev/null")?;
            dup2_stdout(&null).and_then(|()| dup2_stderr(&null))?;
            Ok(supervisor.send(&verdict)?)
        })?;
        Ok((Self(child), to_server.context("there is no server")?))
    }

    /// Waits until the uppers are free. The view must be gone.
    pub(super) fn finish(mut self) -> Result<()> {
        // Its exit takes the kernel some milliseconds more, to free the inotify watches.
        match self.0.leave().receive::<Verdict>()? {
            Some(verdict) => verdict.map_err(|cause| anyhow!(cause)),
            None => bail!("the view's server has died"),
        }
    }
}

/// Gives the server one FUSE connection for each overlay, and waits until it has opened them.
pub(super) fn hand_over(
    server: &Channel,
    connections: &[std::os::fd::OwnedFd],
) -> Result<(), Failure> {
    let verdict = server.send_descriptors(connections).and_then(|()| server.receive::<Verdict>());
    match verdict.map_err(|error| Failure::Unavailable(error.into()))? {
        Some(verdict) => verdict.map_err(|cause| Failure::BadInput(anyhow!(cause))),
        None => Err(Failure::BadInput(anyhow!("the view's server has died"))),
    }
}

/// Those of the view come first, and then those of its volumes.
pub(super) fn overlays_of<'a>(sandbox: &'a Sandbox<'_>) -> Vec<&'a Config> {
    let volumes = sandbox.held_volumes().map(|(_, config)| config);
    sandbox.view.overlays().into_iter().chain(volumes).collect()
}

fn serve(sandbox: &Sandbox<'_>, open: OpenOverlay, builder: &Channel) -> Result<()> {
    let view = sandbox.view;
    let connections = builder.receive_descriptors()?;
    if connections.is_empty() {
        return Ok(());
    }
    if matches!(view, View::Image(_)) && !is_real_root() {
        give_up_chown()?;
    }
    let connect = |(config, connection): (&Config, _)| {
        refuse_if_mounted(config)?;
        let config = for_view(config, view);
        let overlay = Arc::new(open(&config)?);
        if config.discards {
            // Nobody needs this upper tidy or unlocked, so nobody need wait while each node is freed.
            std::mem::forget(overlay.clone());
        }
        Ok(Mount::on_connection(overlay, &config, connection)?)
    };
    let mounts: Result<Vec<_>> =
        overlays_of(sandbox).into_iter().zip(connections).map(connect).collect();
    builder.send(&mounts.as_ref().map(drop).map_err(|error| format!("{error:#}")))?;
    // The builder reports a failure.
    let Ok(mut mounts) = mounts else { return Ok(()) };
    thread::scope(|scope| {
        let others: Vec<_> = mounts.drain(1..).map(|mount| scope.spawn(|| mount.serve())).collect();
        mounts.into_iter().try_for_each(Mount::serve)?;
        others
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or(Err(std::io::Error::other("a panic"))))
    })
    .context("the view's server failed")
}

pub(super) fn for_view(config: &Config, view: View<'_>) -> Config {
    let mut config = config.clone();
    if !matches!(view, View::Image(_)) {
        config.live_lowers = true;
        config.client_ids = match (is_real_root(), sys::may_mount()) {
            (true, _) => ClientIds::All,
            (false, true) => ClientIds::AllButOverflow,
            // The builder has made a user namespace.
            (false, false) => ClientIds::Own,
        };
    }
    config
}

/// Makes the server store other owners in attributes, also for symlinks. A subordinate id on a
/// real file would mean nothing outside the namespace.
fn give_up_chown() -> std::io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective.remove(CapabilitySet::CHOWN);
    Ok(set_capabilities(None, sets)?)
}
