//! A view that many commands share. Its mount lives in namespaces that only descriptors keep, and
//! each command makes its own namespaces from those.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use plyfs_overlay::{Config, Overlay};
use rustix::fs::{Mode, OFlags};
use rustix::thread::move_into_link_name_space;

use super::plan::{self, Part, Source};
use super::stage::Stage;
use super::{Waiting, devices, enter, keep, overlays, server};
use crate::keeper::{self, Report};
use crate::supervisor::Child;
use crate::{Backend, Entrance, Failure, Identity, Sandbox, View, enter_namespace, sys};

/// Mounts, and adapts `config` to that. Returns the namespaces, in the order in which to enter
/// them, then the mount's root, and last the FUSE connection. It is `None` where namespaces are refused.
pub(crate) fn connect_shared(
    config: &mut Config,
    mountpoint: &Path,
) -> Result<Option<Vec<OwnedFd>>> {
    let names = if sys::may_mount() { &["mnt"][..] } else { &["user", "mnt"] };
    let mounter = Child::fork(|server| {
        if let Err(refusal) = enter_namespace(Identity::Same) {
            return Ok(server.send(&Report::NoNamespace(format!("{refusal:#}")))?);
        }
        let open = |name| Ok(File::open(format!("/proc/self/ns/{name}"))?.into());
        let connection = plyfs_fusefs::connect(config, mountpoint);
        let root = rustix::fs::open(mountpoint, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let made = names.iter().map(open).chain([root.map_err(Into::into), connection]);
        match made.collect::<std::io::Result<Vec<_>>>() {
            Ok(made) => {
                server.send(&Report::Ready).and_then(|()| server.send_descriptors(&made))?
            }
            Err(error) => server.send(&Report::Unavailable(error.to_string()))?,
        }
        Ok(())
    })?;
    if mounter.wait_until_ready().map_err(Failure::into_error)?.is_err() {
        return Ok(None);
    }
    *config = server::for_view(config, View::Folder(config));
    Ok(Some(mounter.channel().receive_descriptors()?))
}

pub(crate) fn join(sandbox: &Sandbox<'_>, entrance: &Entrance) -> Result<Waiting, Failure> {
    let mut command = sandbox.command.clone();
    let socket = Path::new("/dev").join(devices::SOCKET);
    command.environment.push((Entrance::SOCKET_VARIABLE.into(), socket.into()));
    let (sandbox, backend) =
        (&Sandbox { command: &command, ..*sandbox }, Backend::Fuse(Overlay::open));
    let mut parts = plan::plan(sandbox, backend).map_err(Failure::Unavailable)?;
    // Only the server may write to the upper, which it seals while commands run.
    parts.retain(|part| !matches!(part.source, Source::Writable(_)));
    let builder = Child::fork(|supervisor| {
        keeper::ignore_job_control()?;
        let built = build(sandbox, entrance, &parts).map_err(Failure::Unavailable);
        let kept = built.and_then(|stage| keep(sandbox, backend, stage, supervisor));
        Ok(kept.or_else(|failure| supervisor.send(&Report::from(failure)))?)
    });
    let builder = builder.map_err(Failure::Unavailable)?;
    builder.wait_until_ready()?.map_err(|refusal| Failure::Unavailable(anyhow!(refusal)))?;
    Ok(Waiting { builder, server: None, kernel_writes: false })
}

fn build(sandbox: &Sandbox<'_>, entrance: &Entrance, parts: &[Part]) -> Result<Stage> {
    let mut namespaces = entrance.namespaces.iter();
    namespaces.try_for_each(|it| move_into_link_name_space(it.as_fd(), None)).context(
        "cannot enter the view, whose server was started in another user namespace; run this \
         there, or wait until that server has left",
    )?;
    enter(sandbox.network)?;
    let mut stage = Stage::new(sandbox)?;
    stage.socket = Some(entrance.socket.clone());
    let mountpoint = std::slice::from_ref(&entrance.mountpoint);
    overlays::add_to_served(sandbox.view, parts, mountpoint, &mut stage).map(|()| stage)
}
