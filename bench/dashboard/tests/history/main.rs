//! The dashboard's commands, on made-up histories and on recorded ones.

mod check;
mod page;
mod reading;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

/// Made-up noise of about 3%, in a cycle of seven runs.
const WOBBLE: [f64; 7] = [1.0, 1.04, 0.97, 1.02, 0.96, 1.03, 0.99];

struct Answer {
    status: i32,
    stdout: String,
    stderr: String,
}

/// The `index`th run of a history, of the commit `c{index}`. The times are of plyfs and the kernel.
fn run(index: usize, workloads: &[(&str, f64, f64)]) -> Value {
    let figures = |contender, ms: f64| {
        let samples = [0.98, 1.0, 1.03, 0.99, 1.01].map(|share| share * ms);
        json!({"contender": contender, "samples_ms": samples, "peak_memory_bytes": 5 << 20})
    };
    let row = |(place, &(name, plyfs, kernel)): (usize, &(&str, f64, f64))| {
        let plyfs = plyfs * WOBBLE[(index + place) % WOBBLE.len()];
        let results =
            [figures("kernel", kernel), figures("plyfs", plyfs), figures("peer", kernel * 9.0)];
        json!({"name": name, "group": name.split('/').next(), "results": results})
    };
    json!({
        "version": 1,
        "environment": {
            "started": 1_800_000_000 + index * 86_400, "commit": format!("c{index}"),
            "kernel": "6.1", "cpu": "Some CPU", "cores": 2, "filesystem": "ext4", "busy": 0.0,
        },
        "settings": {"rounds": 5, "layers": 10, "files": 10_000},
        "contenders": [
            {"label": "kernel", "kind": "kernel"},
            {"label": "plyfs", "kind": "plyfs"},
            {"label": "peer", "kind": "fuse-overlayfs"},
        ],
        "workloads": workloads.iter().enumerate().map(row).collect::<Vec<_>>(),
        "groups": [{"group": "cold", "target": 3.0, "results": [
            {"contender": "kernel", "ratio": 1.0},
            {"contender": "plyfs", "ratio": workloads[0].1 / workloads[0].2, "met": true},
            {"contender": "peer", "ratio": 9.0},
        ]}],
    })
}

/// One workload, in stretches of so many runs with these times of plyfs and the kernel.
fn stretches(all: &[(usize, f64, f64)]) -> Vec<Value> {
    let times = all.iter().flat_map(|&(runs, plyfs, kernel)| vec![(plyfs, kernel); runs]);
    let one = |(index, (plyfs, kernel))| run(index, &[("cold/read", plyfs, kernel)]);
    times.enumerate().map(one).collect()
}

fn lines(runs: &[Value]) -> String {
    runs.iter().map(|run| format!("{run}\n")).collect()
}

fn dashboard() -> Command {
    Command::new(env!("CARGO_BIN_EXE_plyfs-dashboard"))
}

fn ask(history: impl AsRef<[u8]>, arguments: &[&str]) -> Answer {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, history).unwrap();
    let output = dashboard().args(arguments).arg("--history").arg(file.path()).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Answer { status: output.status.code().unwrap(), stdout, stderr }
}

/// The report of `check`, whose exit status must agree with it.
fn checked(history: &str) -> Value {
    let answer = ask(history, &["check", "--json"]);
    let report: Value = serde_json::from_str(&answer.stdout).expect(&answer.stderr);
    assert_eq!(answer.status, i32::from(report["regressions"] != json!([])));
    report
}
