//! `plyfs doctor`. Each backend is tried for real, in a private mount namespace.

mod self_test;

use std::env;
use std::fmt::Write;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use plyfs_kernel_overlay as kernel;
use plyfs_server::Backend;
use serde::Serialize;
use serde_json::json;

use crate::output::{self, Format};

#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    /// Try mounting, run and apply in a temporary folder, and print a report for a bug
    #[arg(long)]
    self_test: bool,
    /// Give up the self-test after so long
    #[arg(long, value_name = "SECONDS", default_value_t = 55, requires = "self_test")]
    time_limit: u32,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Finding {
    backend: Backend,
    command: &'static str,
    works: bool,
    /// The cause and the way out.
    problem: Option<String>,
}

pub(crate) fn doctor(args: &DoctorArgs) -> Result<ExitCode> {
    let format = args.format;
    if args.self_test {
        return self_test::self_test(format, Duration::from_secs(args.time_limit.into()));
    }
    let mut findings = Vec::new();
    for backend in [Backend::Fuse, Backend::Kernel] {
        let run = try_run(backend);
        for (command, outcome) in [("mount", &check_mount(backend, &run)), ("run", &run)] {
            findings.push(Finding {
                backend,
                command,
                works: outcome.is_ok(),
                problem: outcome.as_ref().err().map(|error| format!("{error:#}")),
            });
        }
    }
    let mut text = String::new();
    for finding in &findings {
        write!(text, "{:<7} plyfs {:<6}", finding.backend, finding.command)?;
        match &finding.problem {
            None => writeln!(text, " works")?,
            Some(problem) => writeln!(text, " does not work: {problem}")?,
        }
    }
    output::print(format, &json!({ "checks": findings }), text)?;
    Ok(match findings.iter().any(|finding| finding.works) {
        true => ExitCode::SUCCESS,
        false => ExitCode::FAILURE,
    })
}

/// Writes a file in a view of an empty folder.
fn try_run(backend: Backend) -> Result<()> {
    let lower = tempfile::tempdir().context("cannot create a temporary folder; set TMPDIR")?;
    let trial = Command::new(env::current_exe()?)
        .args(["run", "--backend", &backend.to_string()])
        .args(["--", "/bin/sh", "-c", "echo works >trial"])
        .current_dir(&lower)
        .stdin(Stdio::null())
        .output()
        .context("cannot start a trial run")?;
    let complaint = String::from_utf8_lossy(&trial.stderr);
    let complaint = complaint.trim().trim_start_matches("plyfs: ");
    // The trial's own folder and the backend's name would say nothing here.
    let cause = complaint.split_once(" backend failed: ");
    let cause = cause.map_or(complaint, |(_, cause)| cause);
    ensure!(trial.status.success(), "{cause}");
    Ok(())
}

/// `mount` does what the trial run did, but in the caller's own mount namespace.
fn check_mount(backend: Backend, trial: &Result<()>) -> Result<()> {
    match (kernel::probe(), backend) {
        #[cfg(target_os = "linux")]
        (Err(kernel::Error::NotPermitted), Backend::Fuse) => {
            plyfs_server::probe_fuse()?;
            check_fusermount()
        }
        (Err(error), Backend::Kernel) => Err(error.into()),
        _ => match trial {
            Ok(()) => Ok(()),
            Err(error) => bail!("{error:#}"),
        },
    }
}

#[cfg(target_os = "linux")]
fn check_fusermount() -> Result<()> {
    use std::os::unix::fs::MetadataExt;

    let folders = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&folders).map(|folder| folder.join("fusermount3"));
    let Some(path) = candidates.find(|path| path.is_file()) else {
        bail!("fusermount3 is not on the PATH; install the fuse3 package");
    };
    let program = path.metadata()?;
    ensure!(
        program.uid() == 0 && program.mode() & 0o4000 != 0,
        "{path:?} is not setuid root here; reinstall the fuse3 package, or use `plyfs run`"
    );
    ensure!(
        !rustix::thread::no_new_privs()?,
        "this process may not gain privileges, which fusermount3 needs; use `plyfs run`"
    );
    Ok(())
}
