//! A live mount's control channel: one line of JSON each way over a Unix socket.
//!
//! Anyone can connect to or bind its name, so both ends check the other's credentials.

pub(crate) mod address;
#[cfg(test)]
mod fuzz;

use std::ffi::OsString;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use plyfs_host::MountEntry;
use plyfs_overlay::catch_panic;
use rustix::io::Errno;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use plyfs_host::sys::peer_uid;

use crate::job::{Job, Outcome};
use crate::report::Report;
use address::connect;

const VERSION: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_REQUEST: u64 = 1 << 20;
const SHUTTING_DOWN: &str = "it is shutting down";

#[derive(Serialize, Deserialize)]
struct Request {
    version: u32,
    command: String,
    /// For the command `job`.
    job: Option<Job>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    Status(Box<Report>),
    /// Unlike the report's, this path keeps bytes that are not UTF-8.
    Upper(Option<OsString>),
    Outcome(Outcome),
    Working(bool),
    /// The job was taken on, and failed.
    Failed(String),
    Error(String),
}

/// What a server can say and do. `None` means that serving has ended.
pub(crate) trait Service: Sync {
    fn upper(&self) -> Option<&Path>;
    fn status(&self) -> Option<Report>;
    fn run(&self, job: &Job) -> Option<Result<Outcome>>;
    /// Whether a job is running, which the server does not leave half done.
    fn is_working(&self) -> bool;
}

/// The server's end.
pub(crate) struct Listener {
    socket: UnixListener,
    pub name: String,
}

impl Listener {
    pub(crate) fn bind(device: (u32, u32)) -> io::Result<Self> {
        address::bind(device).map(|(socket, name)| Self { socket, name })
    }

    /// Answers each client on a thread, since a job may be long. The first one to come once `closed`
    /// is set closes the socket, and this returns when the others have their answers.
    pub(crate) fn answer(self, service: &impl Service, closed: &AtomicBool) {
        let log = |error: anyhow::Error| tracing::debug!("control channel: {error:#}");
        thread::scope(|scope| {
            let socket = self.socket;
            let admit = || -> Result<()> {
                // Out of descriptors, most likely, which spinning would not mend.
                let pause = |_: &io::Error| thread::sleep(Duration::from_millis(100));
                let (client, _) = socket.accept().inspect_err(pause)?;
                limit_waits(&client)?;
                // Before reading, so that a stranger cannot hold the channel up.
                if !is_owner_or_root(peer_uid(&client)?) {
                    let reason = "it answers only the user who mounted it, and root";
                    return send(&client, &Reply::Error(reason.into()));
                }
                let answer = move || answer_one(&client, service).unwrap_or_else(log);
                Ok(thread::Builder::new().spawn_scoped(scope, answer).map(drop)?)
            };
            while !closed.load(SeqCst) {
                catch_panic(|| Ok(admit()))
                    .unwrap_or_else(|error| Err(error.into()))
                    .unwrap_or_else(log);
            }
        })
    }
}

fn answer_one(client: &UnixStream, service: &impl Service) -> Result<()> {
    let request = receive::<Request>(client, LONGEST_REQUEST);
    let asked = request.as_ref().map(|asked| (asked.version, asked.command.as_str(), &asked.job));
    let reply = match asked {
        Ok((VERSION, "status", _)) => service.status().map(|report| Reply::Status(report.into())),
        Ok((VERSION, "upper", _)) => Some(Reply::Upper(service.upper().map(Into::into))),
        Ok((VERSION, "working", _)) => Some(Reply::Working(service.is_working())),
        Ok((VERSION, "job", Some(job))) => run_guarded(service, job).map(|outcome| {
            outcome.map_or_else(|error| Reply::Failed(format!("{error:#}")), Reply::Outcome)
        }),
        _ => {
            Some(Reply::Error("it runs another version of plyfs; mount again with this one".into()))
        }
    };
    // The job is done, and a client that was stopped meanwhile still needs to hear how it went.
    if matches!(reply, Some(Reply::Outcome(_) | Reply::Failed(_))) {
        client.set_write_timeout(None)?;
    }
    send(client, &reply.unwrap_or_else(|| Reply::Error(SHUTTING_DOWN.into())))
}

/// A panic fails this job alone.
fn run_guarded(service: &impl Service, job: &Job) -> Option<Result<Outcome>> {
    catch_panic(|| Ok(service.run(job))).unwrap_or_else(|error| Some(Err(error.into())))
}

fn is_owner_or_root(uid: u32) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    // A user namespace shows every user that it does not map under this one id.
    let overflow = read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65_534);
    let could_be_anyone =
        uid == overflow && !read("/proc/self/uid_map").contains(&u32::MAX.to_string());
    (uid == 0 || uid == geteuid().as_raw()) && !could_be_anyone
}

/// The way to the server of one mount.
pub struct Client {
    name: String,
    uid: u32,
}

impl Client {
    /// Gives `None` if no server listens for `mount` in this network namespace.
    pub(crate) fn find(mount: &MountEntry) -> Result<Option<Self>> {
        let owner = mount.option("user_id");
        let owner = owner.and_then(|uid| uid.to_str()?.parse().ok());
        for name in address::names(mount.device)? {
            let stream = match connect(&name) {
                Ok(stream) => stream,
                // It is this process that lacks something, which says nothing of the server.
                Err(error) if is_exhaustion(&error) => return Err(error.into()),
                Err(_) => continue,
            };
            let uid = peer_uid(&stream)?;
            if [owner, Some(0), Some(geteuid().as_raw())].contains(&Some(uid)) {
                return Ok(Some(Self { name, uid }));
            }
        }
        Ok(None)
    }

    pub(crate) fn status(&self) -> Result<Report> {
        match self.ask("status", None)? {
            Reply::Status(report) => Ok(*report),
            _ => bail!("its server answered another question"),
        }
    }

    pub(crate) fn upper(&self) -> Result<Option<PathBuf>> {
        match self.ask("upper", None)? {
            Reply::Upper(path) => Ok(path.map(Into::into)),
            _ => bail!("its server answered another question"),
        }
    }

    /// A server of an earlier release does not say, and one that has gone does not work.
    pub(crate) fn is_working(&self) -> bool {
        matches!(self.ask("working", None), Ok(Reply::Working(true)))
    }

    /// Waits for as long as the job takes. If this process ends first, the job still finishes.
    pub(crate) fn run(&self, job: &Job) -> Result<Outcome> {
        match self.ask("job", Some(job))? {
            Reply::Outcome(outcome) => Ok(outcome),
            Reply::Failed(reason) => bail!(reason),
            _ => bail!("its server answered another question"),
        }
    }

    fn ask(&self, command: &str, job: Option<&Job>) -> Result<Reply> {
        let stream = connect(&self.name).context("cannot reach its server")?;
        ensure!(peer_uid(&stream)? == self.uid, "its server has gone");
        limit_waits(&stream)?;
        stream.set_read_timeout(job.is_none().then_some(TIMEOUT))?;
        let request = Request { version: VERSION, command: command.into(), job: job.cloned() };
        // A refusal can come before the request is read, and says more than the failed write.
        let sent = send(&stream, &request);
        match receive(&stream, u64::MAX) {
            Ok(Reply::Error(reason)) => bail!("its server refused: {reason}"),
            Ok(reply) => Ok(reply),
            Err(error) => Err(sent.err().unwrap_or(error)).context("its server did not answer"),
        }
    }

    /// Waits up to `patience` for the server to exit, and returns whether it did.
    pub(crate) fn wait_for_exit(&self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        while !address::has_gone(&self.name) {
            if Instant::now() > deadline {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }
}

fn is_exhaustion(error: &io::Error) -> bool {
    let exhausted = [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOBUFS];
    Errno::from_io_error(error).is_some_and(|errno| exhausted.contains(&errno))
}

fn limit_waits(stream: &UnixStream) -> io::Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

fn receive<T: DeserializeOwned>(stream: &UnixStream, longest: u64) -> Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(longest)).read_line(&mut line)?;
    ensure!(line.ends_with('\n'), "the connection was closed");
    Ok(serde_json::from_str(&line)?)
}
