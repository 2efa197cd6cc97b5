//! A worker's virtual machine, and the plyfs that serves it for one mount, over virtiofs or NFS.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::agent::{Answer, Order};
use super::handover::Device;
use super::mounter::Mounter;
use super::nfs::Line;
use super::sandbox::PRIVATE_FOLDER;
use crate::transcript::Record;

fn private(name: &str) -> PathBuf {
    Path::new(PRIVATE_FOLDER).join(name)
}

struct Server {
    process: Child,
    socket: UnixStream,
}

impl Server {
    fn start(plyfs: &Path, options: &str) -> Result<Self> {
        let (socket, log) = (private("server.sock"), fs::File::create(private("server.log"))?);
        let mut process = Command::new(plyfs)
            .args(["virtiofs", "-o", options, "--socket"])
            .arg(&socket)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()?;
        while process.try_wait()?.is_none() {
            if let Ok(socket) = UnixStream::connect(&socket) {
                return Ok(Self { process, socket });
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Self::wait(process)?;
        bail!("the server ended without listening")
    }

    /// Disconnects, which must end the server cleanly.
    fn stop(self) -> Result<()> {
        drop(self.socket);
        Self::wait(self.process)
    }

    fn wait(mut process: Child) -> Result<()> {
        let status = process.wait()?;
        let log = fs::read_to_string(private("server.log"))?;
        ensure!(status.success(), "{status}: {}", log.trim());
        Ok(())
    }
}

/// It ends with the worker's namespace.
pub(super) struct Guest {
    agent: BufReader<UnixStream>,
    link: Link,
    is_mounted: bool,
}

enum Link {
    Virtiofs { plyfs: PathBuf, device: Device, server: Option<Server>, _vmm: UnixStream },
    Nfs(Line),
}

fn accept(listener: &UnixListener, vmm: &mut Child) -> Result<UnixStream> {
    let patience = Timespec { tv_sec: 1, tv_nsec: 0 };
    while poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&patience))? == 0 {
        ensure!(vmm.try_wait()?.is_none(), "the VMM did not start");
    }
    Ok(listener.accept()?.0)
}

/// Calls `launcher DEVICE-SOCKET AGENT-SOCKET`, and returns both connections.
fn launch(launcher: &Path) -> Result<(UnixStream, BufReader<UnixStream>)> {
    let sockets = [private("device.sock"), private("agent.sock")];
    let listeners = [UnixListener::bind(&sockets[0])?, UnixListener::bind(&sockets[1])?];
    let mut process = Command::new(launcher)
        .args(sockets)
        .env("TMPDIR", PRIVATE_FOLDER)
        .stdin(Stdio::null())
        .stdout(std::io::stderr())
        .spawn()
        .with_context(|| format!("cannot run {}", launcher.display()))?;
    let device = accept(&listeners[0], &mut process)?;
    Ok((device, BufReader::new(accept(&listeners[1], &mut process)?)))
}

impl Guest {
    /// Returns once the guest is ready.
    pub(super) fn boot_for_nfs(launcher: &Path) -> Result<Self> {
        let (port, mut agent) = launch(launcher)?;
        agent.read_line(&mut String::new())?;
        Ok(Self { agent, link: Link::Nfs(Line::new(port.into())?), is_mounted: false })
    }

    /// Returns once the guest is ready.
    pub(super) fn boot(plyfs: &Path, launcher: &Path) -> Result<Self> {
        let empty = tempfile::tempdir_in(PRIVATE_FOLDER)?;
        let server = Server::start(plyfs, &format!("lowerdir={}", empty.path().display()))?;
        let (vmm, mut agent) = launch(launcher)?;
        let mut device = Device::default();
        loop {
            let mut ready = [&vmm, agent.get_ref()].map(|from| PollFd::new(from, PollFlags::IN));
            poll(&mut ready, None)?;
            if ready[0].revents().is_empty() {
                break;
            }
            device.relay(&vmm, &server.socket)?;
        }
        agent.read_line(&mut String::new())?;
        device.take_from(&server.socket)?;
        server.stop()?;
        let link = Link::Virtiofs { plyfs: plyfs.into(), device, server: None, _vmm: vmm };
        Ok(Self { agent, link, is_mounted: false })
    }

    pub(super) fn order(&mut self, order: &Order) -> Result<Vec<Record>> {
        self.agent.get_ref().write_all((serde_json::to_string(order)? + "\n").as_bytes())?;
        let mut line = String::new();
        ensure!(self.agent.read_line(&mut line)? > 0, "the guest has ended");
        serde_json::from_str::<Answer>(&line)?.map_err(|why| anyhow!("in the guest: {why}"))
    }

    pub(super) fn is_mounted(&self) -> bool {
        self.is_mounted
    }

    /// An NFS server is started by `mounter`, which leaves a stand-in for its mount at `at`.
    pub(super) fn mount(
        &mut self,
        (mounter, at): (&Mounter, &Path),
        options: &str,
        forget_inode_numbers: bool,
    ) -> Result<()> {
        match &mut self.link {
            Link::Virtiofs { plyfs, device, server, .. } => {
                let started = Server::start(plyfs, options)?;
                if let Err(error) = device.give_to(&started.socket) {
                    started.stop()?;
                    return Err(error);
                }
                *server = Some(started);
            }
            Link::Nfs(line) => {
                mounter.mount(options, at)?;
                line.join_server_of(at)?;
            }
        }
        self.is_mounted = true;
        // No server can set the flags of a guest's mount.
        let read_only = !options.contains("upperdir=") || options.split(',').any(|o| o == "ro");
        let through_nfs = matches!(self.link, Link::Nfs(_));
        self.order(&Order::Mount { through_nfs, read_only, forget_inode_numbers }).map(drop)
    }

    pub(super) fn unmount(&mut self, (mounter, at): (&Mounter, &Path)) -> Result<()> {
        self.order(&Order::Unmount)?;
        self.is_mounted = false;
        match &mut self.link {
            Link::Virtiofs { device, server, .. } => {
                let server = server.take().context("nothing is served")?;
                device.take_from(&server.socket)?;
                server.stop()
            }
            Link::Nfs(_) => mounter.unmount(at),
        }
    }
}
