//! `plyfs doctor --self-test`: uses this program as a user would, in a temporary folder, and reports
//! what works in a form that can be pasted into a bug.

mod files;
mod jobs;
mod lab;
mod replay;

use std::fmt::Write;
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use plyfs_overlay::PORTABLE;
use serde::Serialize;
use serde_json::json;

use crate::output::{self, Format};
use lab::{Lab, Room};

/// How much of the servers' log a report of a failure ends with.
const LOG_LINES: usize = 20;

type Check = Box<dyn Fn(&Room) -> Result<()> + Send>;

/// The error of a check for which this machine lacks something that plyfs can do without.
#[derive(Debug)]
struct Skipped(&'static str);

impl std::fmt::Display for Skipped {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.0)
    }
}

#[derive(Serialize)]
struct Outcome {
    name: String,
    /// `ok`, `skipped` or `failed`.
    result: &'static str,
    seconds: f64,
    problem: Option<String>,
}

fn checks() -> Vec<(String, Check)> {
    let check = |name: &str, run: fn(&Room) -> Result<()>| (name.into(), Box::new(run) as Check);
    let mut checks = vec![check("mount and unmount", jobs::mount)];
    checks.extend(replay::cases().map(|(name, recorded)| {
        let run: Check = Box::new(move |room| replay::compare(room, name, recorded));
        (format!("as the kernel: {name}"), run)
    }));
    checks.extend([
        check("a long listing", files::long_listing),
        check("locks and programs", files::locks_and_programs),
        check("extended attributes", files::attributes),
        check("run", jobs::run),
        check("run protects the real files", jobs::confinement),
        check("run --allow", jobs::allow),
        check("run --apply", jobs::run_and_apply),
        check("apply on a mount", jobs::apply),
        check("apply stops at a conflict", jobs::conflict),
        check("a workspace, undo and apply", jobs::workspace),
    ]);
    checks
}

pub(super) fn self_test(format: Format, limit: Duration) -> Result<ExitCode> {
    let lab = Arc::new(Lab::new()?);
    let outcomes = run_checks(&lab, limit)?;
    let count = |result| outcomes.iter().filter(|outcome| outcome.result == result).count();
    let has_failed = count("failed") > 0;
    let log = if has_failed { lab.log_tail(LOG_LINES) } else { String::new() };
    lab.clear();

    let system = rustix::system::uname();
    let [name, release, machine] =
        [system.sysname(), system.release(), system.machine()].map(|it| it.to_string_lossy());
    let build = match (PORTABLE, cfg!(target_os = "macos"), cfg!(feature = "nfs")) {
        (false, ..) => "FUSE",
        (_, true, true) => "NFS",
        (_, true, false) => "macFUSE",
        _ if cfg!(feature = "nfs-on-linux") => "portable, NFS",
        _ => "portable, FUSE",
    };
    let (version, system) = (env!("CARGO_PKG_VERSION"), format!("{name} {release} {machine}"));
    let user = if rustix::process::geteuid().is_root() { "root" } else { "a plain user" };

    let mut text = format!("plyfs {version} ({build}) on {system}, as {user}\n");
    for Outcome { name, result, seconds, problem } in &outcomes {
        writeln!(text, "{result:<7} {seconds:>4.1} s  {name}")?;
        problem.iter().flat_map(|it| it.lines()).try_for_each(|it| writeln!(text, "    {it}"))?;
    }
    log.lines().try_for_each(|line| writeln!(text, "log: {line}"))?;
    writeln!(text, "{} ok, {} skipped, {} failed", count("ok"), count("skipped"), count("failed"))?;
    let json = json!({
        "version": version, "build": build, "system": system, "user": user, "checks": outcomes, "log": log,
    });
    output::print(format, &json, text)?;
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Each runs on a thread that can be left behind, since a call to a mount may never return.
fn run_checks(lab: &Arc<Lab>, limit: Duration) -> Result<Vec<Outcome>> {
    let (begun, mut outcomes) = (Instant::now(), Vec::new());
    for (number, (name, check)) in checks().into_iter().enumerate() {
        // One that hangs leaves time for the others.
        let (start, patience) =
            (Instant::now(), limit.saturating_sub(begun.elapsed()).min(limit / 3));
        let (room, (tell, told)) = (Room::new(lab.clone(), number)?, mpsc::channel());
        let verdict = if patience.is_zero() {
            Err(anyhow!("not tried, as the time was up; raise --time-limit"))
        } else {
            thread::Builder::new().spawn(move || drop(tell.send(check(&room))))?;
            let hung = |_| Err(anyhow!("it did not end within {:.0} s", patience.as_secs_f64()));
            told.recv_timeout(patience).unwrap_or_else(hung)
        };
        lab.stop_all();
        outcomes.push(Outcome {
            name,
            result: match &verdict {
                Ok(()) => "ok",
                Err(error) if error.is::<Skipped>() => "skipped",
                Err(_) => "failed",
            },
            seconds: start.elapsed().as_secs_f64(),
            problem: verdict.err().map(|error| lab.anonymous(&format!("{error:#}"))),
        });
    }
    Ok(outcomes)
}
