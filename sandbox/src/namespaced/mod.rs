//! A view that is the command's root, in namespaces of its own.
//!
//! ```text
//! supervisor      the user's own process, with their real ids
//! ├─ server       answers FUSE requests, also with the real ids
//! └─ builder      enters the namespaces, and mounts the overlays
//!    └─ keeper    process 1: puts the root together, and leaves the real one for good
//!       └─ the command
//! ```
//!
//! The kernel ends every process of the namespace with the keeper, and the view goes with the
//! builder. A process whose root is the view has no path to the real files at any time.

mod devices;
mod overlays;
mod plan;
mod privileges;
mod root;
mod server;
mod shared;
mod skeleton;
mod ssh;
mod stage;
mod stand_ins;
mod volumes;

use anyhow::{Context, Result};
use rustix::process::{WaitOptions, waitpid};
use rustix::thread::UnshareFlags;

use crate::channel::Channel;
use crate::keeper::{self, Report};
use crate::supervisor::{Child, Refusal};
use crate::{Backend, Ending, Failure, Identity, Network, Sandbox, View, enter_namespace, sys};
use plan::{Part, Source};
use root::Root;
use server::Server;
pub(crate) use shared::{connect_shared, join};
use stage::Stage;

/// In the order in which they end.
pub(crate) struct Waiting {
    builder: Child,
    server: Option<Server>,
    /// Whether a kernel overlay writes to the machine's upper.
    pub(crate) kernel_writes: bool,
}

impl Waiting {
    pub(crate) fn run(mut self, meanwhile: impl FnOnce()) -> Result<Ending> {
        let ending = self.builder.supervise(meanwhile);
        // The server is told first that the view has gone. Emptying the kernel's cache takes longer.
        if ending.is_ok() && self.server.is_some() && !self.kernel_writes {
            self.builder.leave();
        }
        drop(self.builder);
        self.server.map_or(Ok(()), Server::finish)?;
        ending
    }
}

pub(crate) fn prepare(
    sandbox: &Sandbox<'_>,
    backend: Backend,
) -> Result<Result<Waiting, Refusal>, Failure> {
    let parts = plan::plan(sandbox, backend).map_err(Failure::Unavailable)?;
    let parts = stand_ins::make(sandbox.view.overlays()[0], parts).map_err(Failure::BadInput)?;
    let kernel_writes = parts.iter().any(|part| matches!(part.source, Source::Writable(_)));
    let (server, to_server) = match backend {
        Backend::Fuse(open) => {
            Some(Server::fork(sandbox, open).map_err(Failure::Unavailable)?).unzip()
        }
        Backend::Kernel(_) => (None, None),
    };
    let builder = Child::fork(move |supervisor| {
        keeper::ignore_job_control()?;
        let built = match enter(sandbox.network) {
            Ok(()) => build(sandbox, backend, &parts, to_server, supervisor).map_err(Report::from),
            Err(refusal) => Err(Report::NoNamespace(format!("{refusal:#}"))),
        };
        Ok(built.or_else(|report| supervisor.send(&report))?)
    });
    let waiting =
        Waiting { builder: builder.map_err(Failure::Unavailable)?, server, kernel_writes };
    Ok(waiting.builder.wait_until_ready()?.map(|()| waiting))
}

fn enter(network: Network) -> Result<()> {
    enter_namespace(Identity::Same)?;
    sys::unshare(UnshareFlags::NEWPID | UnshareFlags::NEWIPC)
        .context("a process namespace is refused (see the sysctl user.max_pid_namespaces)")?;
    if network == Network::Loopback {
        sys::unshare(UnshareFlags::NEWNET)
            .context("a network namespace is refused (see the sysctl user.max_net_namespaces)")?;
        sys::raise_loopback().context("cannot set up the loopback interface")?;
    }
    // Each part of the view waits in a descriptor.
    Ok(sys::raise_descriptor_limit()?)
}

/// Mounts the overlays here, so that requests name processes as the server knows them.
fn build(
    sandbox: &Sandbox<'_>,
    backend: Backend,
    parts: &[Part],
    to_server: Option<Channel>,
    supervisor: &Channel,
) -> Result<(), Failure> {
    let mut stage = Stage::new(sandbox).map_err(Failure::Unavailable)?;
    match (backend, to_server) {
        (Backend::Kernel(mount), _) => {
            overlays::mount_kernel(sandbox, parts, mount, &mut stage).map_err(Failure::of_kernel)?
        }
        (Backend::Fuse(_), server) => {
            let server = server.context("there is no server").map_err(Failure::Unavailable)?;
            overlays::mount_fuse(sandbox, parts, &server, &mut stage)?;
        }
    }
    keep(sandbox, backend, stage, supervisor)
}

/// Starts the keeper, and waits until it has ended.
fn keep(
    sandbox: &Sandbox<'_>,
    backend: Backend,
    stage: Stage,
    supervisor: &Channel,
) -> Result<(), Failure> {
    let forked = sys::fork().context("cannot start a process").map_err(Failure::Unavailable)?;
    let Some(keeper) = forked else {
        sys::exit_after(|| match move_in(sandbox, backend, stage) {
            Ok(()) => {
                supervisor.send(&Report::Ready)?;
                keeper::keep(supervisor, sandbox.command, || {
                    Ok(sandbox.command.spawn().map(|it| it.id()))
                })
            }
            Err(failure) => Ok(supervisor.send(&Report::from(failure))?),
        })
    };
    let ended = rustix::io::retry_on_intr(|| waitpid(Some(keeper), WaitOptions::empty()));
    ended.map(drop).context("cannot wait for the command").map_err(Failure::Unavailable)
}

fn move_in(sandbox: &Sandbox<'_>, backend: Backend, mut stage: Stage) -> Result<(), Failure> {
    add_machine_parts(sandbox, &mut stage).map_err(Failure::Unavailable)?;
    let root = Root::assemble(sandbox, &mut stage).map_err(Failure::Unavailable)?;
    volumes::attach(&root, &mut stage).map_err(Failure::BadInput)?;
    let enter = || {
        root.hide_own_folders(sandbox, backend, stage)?;
        root.enter().context("cannot make the view the root")?;
        privileges::give_up(sandbox.network).context("cannot give up privileges")
    };
    enter().map_err(Failure::Unavailable)
}

fn add_machine_parts(sandbox: &Sandbox<'_>, stage: &mut Stage) -> Result<()> {
    stage.add_kernel_folders(sandbox.view)?;
    match sandbox.view {
        View::Image(config) => stage.add_network_files(config)?,
        _ => ssh::add_own_copies(sandbox.command, stage)?,
    }
    stage.add_sockets(sandbox)
}
