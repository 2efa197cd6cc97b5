//! What a server holds at rest, and whether that grows.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Each measure, and by how much it may differ without being growth. Memory does so because a
/// worker's stack and buffer are touched only when that worker is first needed.
pub(crate) const MEASURES: [(&str, u64); 3] =
    [("memory_kib", 2048), ("descriptors", 4), ("nodes", 4)];

pub(crate) type Sample = [u64; MEASURES.len()];

/// A number from `plyfs status`.
pub(crate) fn status(mountpoint: &Path, field: &str) -> Result<u64> {
    let mut command = Command::new("plyfs");
    command.args(["status", "--json"]).arg(mountpoint).stderr(Stdio::inherit());
    let output = command.output().context("cannot run plyfs")?;
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    report[field].as_u64().with_context(|| format!("`plyfs status` gives no {field}"))
}

/// Has the kernel forget all that is not in use, and then looks at the server.
pub(crate) fn sample(mountpoint: &Path, server: u64) -> Result<Sample> {
    let mut remount = Command::new("mount");
    remount.args(["--internal-only", "-o", "remount"]).arg(mountpoint);
    ensure!(remount.status()?.success(), "cannot remount {mountpoint:?}");
    // The kernel does not wait for the server to forget.
    sleep(Duration::from_millis(50));
    let state = fs::read_to_string(format!("/proc/{server}/status"))?;
    let memory = state.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1);
    let descriptors = fs::read_dir(format!("/proc/{server}/fd"))?.count() as u64;
    Ok([
        memory.context("the server has ended")?.parse()?,
        descriptors,
        status(mountpoint, "nodes")?,
    ])
}

/// Fails if the whole last third of the samples lies above the whole first third.
pub(crate) fn judge(samples: &[Sample]) -> Result<()> {
    let third = samples.len() / 3;
    ensure!(third > 0, "too few samples to judge; soak for longer");
    let (early, late) = (&samples[..third], &samples[samples.len() - third..]);
    let grown = MEASURES.iter().enumerate().filter_map(|(at, (name, slack))| {
        let before = early.iter().map(|sample| sample[at]).max()?;
        let after = late.iter().map(|sample| sample[at]).min()?;
        (after > before + slack).then(|| format!("{name} grew from {before} to {after}"))
    });
    let grown: Vec<_> = grown.collect();
    ensure!(grown.is_empty(), "{}", grown.join(", "));
    Ok(())
}

#[test]
fn growth_in_any_measure_fails_and_a_spike_does_not() {
    for (at, (name, slack)) in MEASURES.into_iter().enumerate() {
        let judged = |steps: [u64; 6]| {
            judge(&steps.map(|step| std::array::from_fn(|of| u64::from(of == at) * step * slack)))
        };
        assert!(judged([0, 1, 2, 3, 4, 5]).unwrap_err().to_string().starts_with(name));
        judged([0, 1, 9, 1, 9, 2]).unwrap();
    }
}
