//! The machine that a run's figures belong to.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

#[derive(Default, Serialize)]
pub(crate) struct Environment {
    /// Seconds since 1970.
    pub(crate) started: u64,
    /// The short hash that `bench/run` found, with `-dirty` if files were changed.
    pub(crate) commit: String,
    pub(crate) kernel: String,
    pub(crate) cpu: String,
    pub(crate) cores: usize,
    pub(crate) filesystem: String,
    /// The share of all cores that other programs used just before the run.
    pub(crate) busy: f64,
}

impl Environment {
    pub(crate) fn observe(dir: &Path) -> Result<Self> {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
        let cpu = cpuinfo.lines().find_map(|line| line.strip_prefix("model name\t: "));
        Ok(Self {
            started: SystemTime::UNIX_EPOCH.elapsed()?.as_secs(),
            commit: env::var("PLYFS_BENCH_COMMIT").unwrap_or_else(|_| "unknown".to_owned()),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            cpu: cpu.unwrap_or("unknown CPU").to_owned(),
            cores: thread::available_parallelism()?.get(),
            filesystem: filesystem_type(dir)?,
            busy: busy_share()?,
        })
    }
}

/// Real root would give some contenders powers that a plain user's mounts lack.
pub(crate) fn require_user_namespace() -> Result<()> {
    let map = fs::read_to_string("/proc/self/uid_map")?;
    ensure!(
        rustix::process::geteuid().is_root() && map.split_whitespace().nth(2) == Some("1"),
        "not in a private user namespace; start the benchmark with bench/run"
    );
    Ok(())
}

fn filesystem_type(dir: &Path) -> Result<String> {
    let stat = rustix::fs::statx(
        rustix::fs::CWD,
        dir,
        rustix::fs::AtFlags::empty(),
        rustix::fs::StatxFlags::MNT_ID,
    )?;
    let prefix = format!("{} ", stat.stx_mnt_id);
    let mounts = fs::read("/proc/self/mountinfo")?;
    String::from_utf8_lossy(&mounts)
        .lines()
        .find(|line| line.starts_with(&prefix))
        .and_then(|line| line.split_once(" - ")?.1.split_once(' '))
        // A loop device adds the cost of the filesystem beneath it.
        .map(|(kind, source)| {
            format!("{kind}{}", if source.starts_with("/dev/loop") { "-loop" } else { "" })
        })
        .with_context(|| format!("no mount holds {}", dir.display()))
}

fn busy_share() -> Result<f64> {
    let (idle_before, total_before) = ticks()?;
    thread::sleep(Duration::from_millis(300));
    let (idle, total) = ticks()?;
    Ok(1.0 - (idle - idle_before) / (total - total_before).max(1.0))
}

/// Idle and total time, summed over all cores.
fn ticks() -> Result<(f64, f64)> {
    let stat = fs::read_to_string("/proc/stat")?;
    let fields = stat.split_whitespace().skip(1).take(8).map(str::parse);
    let ticks = fields.collect::<Result<Vec<f64>, _>>()?;
    Ok((*ticks.get(3).context("/proc/stat is cut short")?, ticks.iter().sum()))
}
