//! A workspace's server. It serves the view that all commands share, answers requests, and leaves
//! when it has had none for a while.
//!
//! It has two sockets. The one that commands can reach from inside only shows the changes.

use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, anyhow};
use parking_lot::{Mutex, RwLock};
use plyfs_host::{remove_tree, sys};
use plyfs_overlay::{PORTABLE, catch_panic};
use plyfs_sandbox::{Channel, SharedView, Unserved};

use super::journal::Exit;
use super::protocol::{Answer, Request, VERSION};
use super::session::Session;
use super::store::Workspace;
use crate::Text;

pub(super) const CONTROL_SOCKET: &str = "control";
pub(super) const INNER_SOCKET: &str = "inside";
pub(super) const VIEW: &str = "view";
/// Where commands put their views together.
pub(super) const SCRATCH: &str = "runs";
/// The portable build cannot tell a client what is stale, so each command gets a new mount.
const IDLE: Duration = Duration::from_secs(if PORTABLE { 0 } else { 300 });
/// For the client that has started the server, and for one that has yet to read its answer.
const PATIENCE: Duration = Duration::from_secs(10);
/// Above what a command line can hold.
const LONGEST_REQUEST: usize = 32 << 20;

struct Service {
    session: Mutex<Session>,
    view: SharedView,
    /// Shared for as long as a client is being served.
    clients: RwLock<()>,
    /// Shared while an answer is on its way.
    answers: RwLock<()>,
    events: Sender<Event>,
}

enum Event {
    ClientLeft,
    Stop(Result<()>),
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Outside,
    Inside,
}

/// Calls `ready` once clients can connect. Returns at once if another process holds the workspace,
/// and otherwise the process must end when this returns. It must have no threads yet.
pub fn serve(workspace: &Workspace, ready: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let idle = match env::var("PLYFS_WORKSPACE_IDLE").ok().filter(|text| !text.is_empty()) {
        None => IDLE,
        Some(text) => Duration::from_secs(
            text.parse().context("PLYFS_WORKSPACE_IDLE must be a number of seconds")?,
        ),
    };
    let Some(lock) = workspace.try_lock()? else { return Ok(()) };
    let mut config = workspace.config()?;
    let scratch = workspace.path(SCRATCH);
    remove_tree(&scratch).and_then(|()| fs::create_dir(&scratch))?;
    let unserved =
        Unserved::new(&mut config, &workspace.path(VIEW)).context("cannot mount the view")?;
    let session = Session::open(workspace, &config, lock)?;
    // A socket's path may be only some 100 bytes long.
    env::set_current_dir(workspace.path(""))?;
    let sockets = [(listen(CONTROL_SOCKET)?, Side::Outside), (listen(INNER_SOCKET)?, Side::Inside)];
    env::set_current_dir("/")?;
    sys::stop_signals().thread_block()?;

    let (events, received) = mpsc::channel();
    let stop = |events: Sender<Event>| move |outcome| drop(events.send(Event::Stop(outcome)));
    let (on_signal, on_unmount) = (stop(events.clone()), stop(events.clone()));
    let ended = move |served: io::Result<()>| on_unmount(served.context("the view has failed"));
    let view = unserved
        .serve((session.overlay.clone(), &config), ended)
        .context("cannot mount the view")?;
    let service = Arc::new(Service {
        session: session.into(),
        view,
        clients: RwLock::default(),
        answers: RwLock::default(),
        events,
    });
    spawn(move || on_signal(sys::stop_signals().wait().map(drop).map_err(Into::into)))?;
    for (socket, side) in sockets {
        let service = service.clone();
        spawn(move || service.accept(&socket, side))?;
    }
    let outcome = ready(&workspace.path("server.log")).and_then(|()| service.wait(&received, idle));
    let mut session = service.session.lock();
    let saved = session.save();
    // Nothing more may happen to the workspace, whose lock goes with this process.
    std::mem::forget(session);
    drop(service.answers.try_write_for(PATIENCE));
    outcome.and(saved).and(service.view.unmount())
}

fn listen(name: &str) -> Result<UnixListener> {
    match fs::remove_file(name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        removed => removed?,
    }
    UnixListener::bind(name).context("cannot make the workspace's socket")
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new()
        .name("control".into())
        .spawn(work)
        .map(drop)
        .context("cannot start a thread")
}

impl Service {
    fn wait(&self, events: &Receiver<Event>, idle: Duration) -> Result<()> {
        let mut patience = Some(idle.max(PATIENCE));
        loop {
            match events.recv_timeout(patience.unwrap_or(Duration::MAX)) {
                Ok(Event::Stop(outcome)) => return outcome,
                Ok(Event::ClientLeft) => patience = Some(idle),
                Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {
                    // A client that comes from now on hears nothing, and starts another server.
                    if self.clients.try_write().map(std::mem::forget).is_some() {
                        return Ok(());
                    }
                    patience = None;
                }
            }
        }
    }

    fn accept(self: Arc<Self>, socket: &UnixListener, side: Side) {
        for client in socket.incoming() {
            let service = self.clone();
            let admitted =
                client.map_err(Into::into).and_then(|it| spawn(move || service.attend(it, side)));
            if let Err(error) = admitted {
                tracing::warn!("cannot take a client: {error:#}");
                // Out of descriptors, most likely, which spinning would not mend.
                thread::sleep(Duration::from_millis(100));
            }
        }
    }

    fn attend(&self, client: UnixStream, side: Side) {
        let present = self.clients.read();
        let event = match catch_panic(|| Ok(self.converse(&client.into(), side))) {
            Err(panic) => {
                self.session.lock().is_usable = false;
                Event::Stop(Err(panic.into()))
            }
            Ok(outcome) => {
                outcome.unwrap_or_else(|error| tracing::debug!("a client was lost: {error:#}"));
                if self.session.lock().is_usable { Event::ClientLeft } else { Event::Stop(Ok(())) }
            }
        };
        drop(present);
        // Nobody listens once the process is ending.
        let _ = self.events.send(event);
    }

    fn converse(&self, client: &Channel, side: Side) -> Result<()> {
        if !self.session.lock().is_usable {
            return Ok(());
        }
        client.send(&VERSION)?;
        match client.receive_up_to(LONGEST_REQUEST)? {
            None => Ok(()),
            Some(request @ (Request::Log | Request::Review { .. })) => {
                self.answer(client, |session| session.answer(request))
            }
            Some(_) if side == Side::Inside => self.answer(client, |_| {
                Err(anyhow!("a command in a workspace can only look at it; do this from outside"))
            }),
            Some(Request::Begin(command)) => self.follow(client, command),
            Some(request) => self.answer(client, |session| session.answer(request)),
        }
    }

    /// The client hears back once the view shows what was done.
    fn answer(
        &self,
        client: &Channel,
        work: impl FnOnce(&mut Session) -> Result<Answer>,
    ) -> Result<()> {
        let mut session = self.session.lock();
        let answer = work(&mut session);
        let reply = session.reply(answer);
        let _on_its_way = self.answers.read();
        drop(session);
        self.view.wait_until_fresh();
        Ok(client.send(&reply)?)
    }

    /// A client that is killed hangs up only once its command's processes are gone.
    fn follow(&self, client: &Channel, command: Vec<Text>) -> Result<()> {
        let mut id = None;
        let told = self.answer(client, |session| {
            id = Some(session.begin(command)?);
            Ok(Answer::Done)
        });
        let Some(id) = id else { return told };
        let last =
            told.and_then(|()| Ok(self.view.admit(client).and_then(|()| client.receive())?));
        let exit = if let Ok(Some(Request::End(exit))) = last { exit } else { Exit::Unknown };
        let told = self.answer(client, |session| session.end(id, exit).map(Answer::Ended));
        self.view.warm_up();
        told
    }
}
