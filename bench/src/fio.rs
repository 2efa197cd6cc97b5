//! Loads that fio makes. Each moves a fixed amount, so that it has a time like any other.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::calls::{KIB, MIB, Pass, Tally};
use crate::corpus::Scale;
use crate::driver::WRITTEN_FILE;
use crate::programs::output_of;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Job {
    /// `read`, `write`, `randread` or `randwrite`.
    pub(crate) pattern: &'static str,
    pub(crate) depth: usize,
    /// Chooses the random blocks and what is written.
    pub(crate) seed: u8,
}

#[derive(Deserialize)]
struct Output {
    jobs: [Directions; 1],
}

#[derive(Deserialize)]
struct Directions {
    read: Moved,
    write: Moved,
}

#[derive(Deserialize)]
struct Moved {
    io_bytes: usize,
    total_ios: usize,
    /// In milliseconds, without fio's start.
    runtime: u64,
}

impl Job {
    pub(crate) fn run(self, merged: &Path, scale: Scale) -> Result<Pass> {
        let Self { pattern, depth, seed } = self;
        let size = scale.of(128) * MIB;
        let (block, amount) =
            if pattern.starts_with("rand") { (4 * KIB, size / 8) } else { (MIB, size) };
        // Without direct I/O, requests would not overlap at any depth.
        let options = format!(
            "--output-format=json --name=job --thread --filename={WRITTEN_FILE} --ioengine=libaio \
             --direct=1 --fallocate=none --end_fsync=1 --disk_util=0 --clocksource=clock_gettime \
             --rw={pattern} --iodepth={depth} --bs={block} --size={size} --io_size={amount} \
             --randrepeat=0 --randseed={seed} --buffer_pattern=0xc0ffee{seed:02x}"
        );
        let mut command = Command::new("fio");
        command.args(options.split(' ')).current_dir(merged);
        Pass::self_timed(|| {
            let text = output_of(&mut command)?;
            // Notes may come first.
            let Output { jobs: [job] } = serde_json::from_str(&text[text.find('{').unwrap_or(0)..])
                .with_context(|| format!("cannot read fio's report: {text}"))?;
            let moved = if pattern.ends_with("read") { job.read } else { job.write };
            let tally = Tally { items: moved.total_ios, bytes: moved.io_bytes, digest: 0 };
            Ok((Duration::from_millis(moved.runtime.max(1)), tally))
        })
    }
}
