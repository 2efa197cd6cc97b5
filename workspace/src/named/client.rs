//! Reaching whoever holds a workspace: its server, or else this process.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use plyfs_host::terminal;
use plyfs_sandbox::{Channel, Entrance, Scratch};

use super::journal::{Exit, Step};
use super::protocol::{Answer, Applied, Ended, Reply, Request, VERSION};
use super::service::{CONTROL_SOCKET, INNER_SOCKET, SCRATCH, VIEW};
use super::session::Session;
use super::store::{Store, Workspace};
use crate::{Review, Selection, Shown, Text};

/// Between two looks at a workspace that another process holds.
const PAUSE: Duration = Duration::from_millis(5);

pub enum Client {
    Outside(Workspace),
    /// This process runs in the workspace, whose server has this socket for it.
    Inside {
        socket: PathBuf,
        folder: PathBuf,
    },
}

/// A command's stay in a workspace. Dropping it ends the step without an exit status.
pub struct Visit {
    pub entrance: Entrance,
    pub scratch: Scratch,
    server: Channel,
}

/// Takes the variant `$kind` out of an answer.
macro_rules! expect {
    ($answer:expr, $kind:ident) => {
        match $answer? {
            Answer::$kind(inner) => Ok(inner),
            Answer::Conflicts(conflicts) => Err(conflicts.into()),
            _ => Err(anyhow!("the workspace's server answered another question")),
        }
    };
}

impl Client {
    pub const NAME_VARIABLE: &str = "PLYFS_WORKSPACE";
    pub const FOLDER_VARIABLE: &str = "PLYFS_WORKSPACE_FOLDER";

    /// The workspace that this process runs in.
    pub fn enclosing() -> Option<String> {
        env::var_os(Entrance::SOCKET_VARIABLE).and(env::var(Self::NAME_VARIABLE).ok())
    }

    /// No view shows the store, so no workspace can be changed from inside one.
    pub fn store() -> Result<Store> {
        match Self::enclosing() {
            Some(name) => bail!("this runs inside the workspace {name:?}; do it from outside"),
            None => Store::find(),
        }
    }

    pub fn open(name: &str) -> Result<Self> {
        let variable = |name| PathBuf::from(env::var_os(name).unwrap_or_default());
        if Self::enclosing().is_some_and(|enclosing| enclosing == name) {
            let [socket, folder] = [Entrance::SOCKET_VARIABLE, Self::FOLDER_VARIABLE].map(variable);
            return Ok(Self::Inside { socket, folder });
        }
        Self::store()?.open(name).map(Self::Outside)
    }

    pub fn folder(&self) -> &Path {
        match self {
            Self::Outside(workspace) => workspace.folder(),
            Self::Inside { folder, .. } => folder,
        }
    }

    pub fn log(&self) -> Result<Vec<Step>> {
        expect!(self.ask(Request::Log), Steps)
    }

    /// Of one step, or of all.
    pub fn review(&self, review: Review, step: Option<usize>) -> Result<Shown> {
        expect!(self.ask(Request::Review { review, step }), Shown)
    }

    pub fn undo(&self, to: Option<usize>) -> Result<Step> {
        expect!(self.ask(Request::Undo { to }), Ended).map(|ended| ended.step)
    }

    pub fn discard(&self, paths: Selection) -> Result<Ended> {
        expect!(self.ask(Request::Discard(paths)), Ended)
    }

    /// Its error may be [`Conflicts`](super::Conflicts).
    pub fn apply(&self, paths: Selection, force: bool, dry_run: bool) -> Result<Applied> {
        expect!(self.ask(Request::Apply { paths, force, dry_run }), Applied)
    }

    pub fn fork(&self, name: &str) -> Result<()> {
        self.ask(Request::Fork(name.into())).map(drop)
    }

    /// [`Store::free_space`] then frees what it held.
    pub fn remove(&self) -> Result<()> {
        self.ask(Request::Remove).map(drop)
    }

    fn ask(&self, request: Request) -> Result<Answer> {
        let workspace = match self {
            Self::Outside(workspace) => workspace,
            Self::Inside { socket, .. } => {
                return exchange(
                    &connect(socket)?.context("the workspace's server has gone")?,
                    &request,
                );
            }
        };
        match reach(workspace)? {
            Holder::Server(server) => exchange(&server, &request),
            // Opening it would need room on the disk, and a journal that can be read.
            Holder::Nobody(_lock) if matches!(request, Request::Remove) => {
                workspace.move_to_trash().map(|()| Answer::Done)
            }
            Holder::Nobody(lock) => {
                let mut session = Session::open(workspace, &workspace.config()?, lock)?;
                let answer = session.answer(request);
                unwrap(session.reply(answer))
            }
        }
    }
}

impl Visit {
    /// Begins a step. `server` is the command that [serves](super::serve) the workspace, should it
    /// be needed.
    pub fn begin(
        workspace: &Workspace,
        words: Vec<Text>,
        mut server: process::Command,
    ) -> Result<Self> {
        let server = loop {
            match reach(workspace)? {
                Holder::Server(server) => break server,
                Holder::Nobody(lock) => drop(lock),
            }
            start(&mut server).context("cannot start the workspace's server")?;
        };
        exchange(&server, &Request::Begin(words))?;
        let entrance =
            Entrance::receive(&server, workspace.path(VIEW), workspace.path(INNER_SOCKET))?;
        let scratch =
            Scratch::within(&workspace.path(SCRATCH)).context("cannot make a temporary folder")?;
        Ok(Self { entrance, scratch, server })
    }

    pub fn end(self, status: ExitStatus) -> Result<Ended> {
        drop((self.entrance, self.scratch));
        let exit = status.code().map(Exit::Code).or(status.signal().map(Exit::Signal));
        expect!(exchange(&self.server, &Request::End(exit.unwrap_or(Exit::Unknown))), Ended)
    }
}

enum Holder {
    Server(Channel),
    /// With the lock.
    Nobody(File),
}

fn reach(workspace: &Workspace) -> Result<Holder> {
    loop {
        if let Some(lock) = workspace.try_lock()? {
            return Ok(Holder::Nobody(lock));
        }
        if let Some(server) = connect(&workspace.path(CONTROL_SOCKET))? {
            return Ok(Holder::Server(server));
        }
        thread::sleep(PAUSE);
    }
}

/// `None` if no server listens, or it is just leaving.
fn connect(socket: &Path) -> Result<Option<Channel>> {
    let server = match connect_anywhere(socket) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            return Ok(None);
        }
        stream => Channel::from(stream.with_context(|| format!("cannot connect to {socket:?}"))?),
    };
    let Some(version) = server.receive::<u32>()? else { return Ok(None) };
    ensure!(
        version == VERSION,
        "the workspace's server is of another version of plyfs; wait until it has left"
    );
    Ok(Some(server))
}

/// A socket's path may be only some 100 bytes long.
fn connect_anywhere(socket: &Path) -> io::Result<UnixStream> {
    if let Ok(address) = SocketAddr::from_pathname(socket) {
        return UnixStream::connect_addr(&address);
    }
    let here = File::open(".")?;
    env::set_current_dir(socket.parent().unwrap_or(socket))?;
    let stream = UnixStream::connect(socket.file_name().unwrap_or_default());
    rustix::process::fchdir(here)?;
    stream
}

/// A server closes its stderr once it listens, and says there why it cannot.
fn start(server: &mut process::Command) -> Result<()> {
    let mut child =
        server.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (mut said, mut ready) = (String::new(), Vec::new());
    child.stderr.take().context("there is no stderr")?.read_to_string(&mut said)?;
    child.stdout.take().context("there is no stdout")?.read_to_end(&mut ready)?;
    if ready.is_empty() {
        let status = child.wait()?;
        let cause = said.trim().trim_start_matches("plyfs: ");
        let cause = if cause.is_empty() { status.to_string() } else { cause.into() };
        ensure!(status.success(), cause);
    }
    terminal::to_stderr(&said);
    Ok(())
}

fn exchange(server: &Channel, request: &Request) -> Result<Answer> {
    let gone = "the workspace's server has died; `plyfs log` shows how far it came";
    let reply = server.send(request).and_then(|()| server.receive()).context(gone)?;
    unwrap(reply.context(gone)?)
}

fn unwrap(Reply { notes, answer }: Reply) -> Result<Answer> {
    notes.iter().for_each(terminal::note);
    answer.map_err(|cause| anyhow!(cause))
}
