//! Timing whole commands as a plain user.
//!
//! The benchmark is the root of a user namespace. So a copy of it, in a further namespace where it
//! has no privilege, starts the commands. It inherits their orphans, whose CPU time counts too.

use std::io::{BufRead, BufReader, Read, Seek, Write, stdin};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, getpid, set_child_subreaper};
use serde::{Deserialize, Serialize};

use crate::server::Server;
use crate::sys;

/// Who real root is in the further namespace.
const STAND_IN: &str = "1000";

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) words: Vec<String>,
    pub(crate) folder: PathBuf,
    pub(crate) environment: Vec<(String, String)>,
    /// Whether processes stay behind for the next command.
    pub(crate) keeps_server: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reading {
    /// Until the command has ended and its output has closed.
    pub(crate) elapsed: Duration,
    /// Of all its processes, also after that.
    pub(crate) cpu: Duration,
    /// Of the processes that stay.
    pub(crate) server_cpu: Option<Duration>,
    /// The largest resident size of any process, in bytes.
    pub(crate) peak_memory: u64,
    pub(crate) output: String,
}

pub(crate) struct Stopwatch(Child, BufReader<ChildStdout>);

impl Stopwatch {
    pub(crate) fn start() -> Result<Self> {
        let outer = |map| -> Result<String> {
            let map = fs::read_to_string(format!("/proc/self/{map}"))?;
            Ok(map.split_whitespace().nth(1).filter(|&id| id != "0").unwrap_or(STAND_IN).into())
        };
        let mut child = Command::new("unshare")
            .args(["--map-user", &outer("uid_map")?, "--map-group", &outer("gid_map")?])
            .arg(env::current_exe()?)
            .arg("--stopwatch")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run unshare")?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self(child, answers))
    }

    pub(crate) fn time(&mut self, order: &Order) -> Result<Reading> {
        writeln!(self.0.stdin.as_ref().context("no pipe")?, "{}", serde_json::to_string(order)?)?;
        let mut answer = String::new();
        self.1.read_line(&mut answer)?;
        let answer: Result<Reading, String> =
            serde_json::from_str(&answer).context("the plain user's process has ended")?;
        answer.map_err(|cause| anyhow!("`{}`: {cause}", order.words.join(" ")))
    }
}

/// The copy itself.
pub(crate) fn serve() -> Result<()> {
    set_child_subreaper(Some(getpid()))?;
    for line in stdin().lines() {
        let reading = time(&serde_json::from_str(&line?)?).map_err(|error| format!("{error:#}"));
        println!("{}", serde_json::to_string(&reading)?);
    }
    Ok(())
}

fn time(order: &Order) -> Result<Reading> {
    let (mut complaints, mut output) = (tempfile::tempfile()?, String::new());
    let mut command = Command::new(&order.words[0]);
    command.args(&order.words[1..]).current_dir(&order.folder);
    command.env_clear().envs(order.environment.iter().cloned());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(complaints.try_clone()?);
    let servers = if order.keeps_server { others()? } else { Vec::new() };
    let servers_cpu = || servers.iter().map(Server::cpu_time).sum::<Result<Duration>>();
    let cpu_before = servers_cpu()?;

    let start = Instant::now();
    let mut child = command.spawn().context("cannot start it; install it")?;
    child.stdout.take().context("no pipe")?.read_to_string(&mut output)?;
    let ended = sys::reap(Some(Pid::from_child(&child)))?.context("it has vanished")?;
    let elapsed = start.elapsed();

    let mut said = String::new();
    complaints.rewind().and_then(|()| complaints.read_to_string(&mut said))?;
    ensure!(ended.status.success(), "it ended with {}:\n{said}", ended.status);
    let (mut cpu, mut peak_memory) = (ended.cpu, ended.peak_memory);
    while !order.keeps_server
        && let Some(orphan) = sys::reap(None)?
    {
        (cpu, peak_memory) = (cpu + orphan.cpu, peak_memory.max(orphan.peak_memory));
    }
    for server in &servers {
        server.wait_until_idle()?;
        peak_memory = peak_memory.max(server.peak_memory()?);
    }
    let server_cpu = order.keeps_server.then_some(servers_cpu()? - cpu_before);
    Ok(Reading { elapsed, cpu, server_cpu, peak_memory, output })
}

/// The living processes that started after this one. The benchmark has a PID namespace to itself.
fn others() -> Result<Vec<Server>> {
    let mut others = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let pid = entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
        let Some(pid) = pid.filter(|&pid| pid > std::process::id()) else {
            continue;
        };
        // One that has ended has no memory.
        let server = Server::with_pid(pid.cast_signed());
        others.extend(server.ok().filter(|server| server.peak_memory().is_ok()));
    }
    Ok(others)
}
