//! The file of runs that `bench/run` appends to. Fields that are not named here are ignored.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

const FORMAT_VERSION: u64 = 1;

#[derive(Deserialize)]
pub(crate) struct Run {
    pub(crate) environment: Environment,
    pub(crate) settings: Settings,
    pub(crate) contenders: Vec<Contender>,
    pub(crate) workloads: Vec<Workload>,
    #[serde(default)]
    pub(crate) groups: Vec<Group>,
}

#[derive(Deserialize)]
pub(crate) struct Environment {
    started: u32,
    #[serde(default = "unknown")]
    pub(crate) commit: String,
    #[serde(flatten)]
    pub(crate) machine: Machine,
    #[serde(default)]
    pub(crate) busy: f64,
}

/// Times are compared only where all of this is the same.
#[derive(Deserialize, PartialEq)]
pub(crate) struct Machine {
    kernel: String,
    cpu: String,
    cores: u32,
    filesystem: String,
}

/// A run's settings, less the rounds, which do not change what a time means.
#[derive(PartialEq)]
pub(crate) struct Settings(pub(crate) BTreeMap<String, Value>);

#[derive(Deserialize, PartialEq)]
pub(crate) struct Contender {
    pub(crate) label: String,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Deserialize, Eq, Ord, PartialEq, PartialOrd)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    Plyfs,
    FuseOverlayfs,
    Kernel,
    Bare,
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
pub(crate) struct Workload {
    pub(crate) name: String,
    pub(crate) group: String,
    /// Whose time its ratios are to, if not the kernel's.
    pub(crate) baseline: Option<Kind>,
    pub(crate) results: Vec<Figures>,
}

#[derive(Deserialize)]
pub(crate) struct Figures {
    pub(crate) contender: String,
    pub(crate) samples_ms: Vec<f64>,
    pub(crate) server_cpu_ms: Option<f64>,
    pub(crate) peak_memory_bytes: Option<u64>,
}

#[derive(Deserialize)]
pub(crate) struct Group {
    pub(crate) group: String,
    pub(crate) target: Option<f64>,
    pub(crate) results: Vec<Verdict>,
}

#[derive(Deserialize)]
pub(crate) struct Verdict {
    contender: String,
    ratio: Option<f64>,
    /// Given only for a whole group with the standard settings.
    pub(crate) met: Option<bool>,
}

fn unknown() -> String {
    "unknown".to_owned()
}

pub(crate) fn default_path() -> Result<PathBuf> {
    crate::history_path::default().context("HOME is not set; name the history with --history FILE")
}

/// At least one run, the oldest first.
pub(crate) fn read(path: &Path) -> Result<Vec<Run>> {
    let bytes = fs::read(path).with_context(|| {
        format!("cannot read {path:?}; record a run with bench/run, or give --history FILE")
    })?;
    let text = String::from_utf8_lossy(&bytes);
    let (mut runs, mut warnings) = (Vec::new(), Vec::new());
    for (number, line) in (1..).zip(text.lines()) {
        let line = line.trim_start_matches('\u{feff}').trim();
        match serde_json::from_str(line) {
            Ok(value) => {
                runs.push(parse(value).with_context(|| format!("{path:?}, line {number}"))?)
            }
            Err(_) if line.is_empty() => {}
            Err(error) => warnings.push(format!(
                "{path:?}, line {number} is cut short or damaged at column {}; leaving it out",
                error.column()
            )),
        }
    }
    ensure!(
        !runs.is_empty(),
        "{path:?} holds no run; each line must be one report of `bench/run --json`, in UTF-8"
    );
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    runs.sort_by_key(|run: &Run| run.environment.started);
    Ok(runs)
}

fn parse(mut value: Value) -> Result<Run> {
    match value["version"].as_u64() {
        Some(FORMAT_VERSION) => {}
        Some(newer @ 2..) => bail!(
            "the run has format version {newer}, but this program reads {FORMAT_VERSION}; \
             use a newer checkout"
        ),
        _ => bail!("no format version; each line must be one report of `bench/run --json`"),
    }
    make_printable(&mut value);
    let run: Run = serde_json::from_value(value).context("not a report of `bench/run --json`")?;
    for Figures { contender, .. } in run.workloads.iter().flat_map(|workload| &workload.results) {
        let is_listed = run.contenders.iter().any(|listed| listed.label == *contender);
        ensure!(is_listed, "{contender:?} has results, but is not among the contenders");
    }
    Ok(run)
}

/// Control characters would steer a terminal, and XML forbids them.
fn make_printable(value: &mut Value) {
    match value {
        Value::String(text) => *text = printable(text),
        Value::Array(items) => items.iter_mut().for_each(make_printable),
        Value::Object(fields) => fields.values_mut().for_each(make_printable),
        _ => {}
    }
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// The runs from the first one of `commit`, which may be longer or shorter than the recorded hash.
pub(crate) fn since<'a>(runs: &'a [Run], commit: &str) -> Result<&'a [Run]> {
    let commits = || runs.iter().map(|run| run.environment.commit.as_str());
    let abbreviates = |own: &str| own.starts_with(commit) || commit.starts_with(own);
    let first = commits().position(|own| own == commit).or_else(|| commits().position(abbreviates));
    let first = first.with_context(|| format!("no run is of the commit {commit:?}"))?;
    Ok(&runs[first..])
}

impl Run {
    /// Such as `2026-01-31 23:59`, in UTC.
    pub(crate) fn time(&self) -> String {
        let started = UNIX_EPOCH + Duration::from_secs(self.environment.started.into());
        humantime::format_rfc3339_seconds(started).to_string()[..16].replace('T', " ")
    }
}

impl Machine {
    pub(crate) fn describe(&self) -> String {
        let Self { kernel, cpu, cores, filesystem } = self;
        format!("Linux {kernel}, {cores} cores of {cpu}, {filesystem}")
    }

    /// What differs in `next`: a name, the old value and the new.
    pub(crate) fn changes(&self, next: &Self) -> Vec<(&'static str, String, String)> {
        let cpu = |machine: &Self| format!("{} cores of {}", machine.cores, machine.cpu);
        let all = [
            ("kernel", self.kernel.clone(), next.kernel.clone()),
            ("CPU", cpu(self), cpu(next)),
            ("filesystem", self.filesystem.clone(), next.filesystem.clone()),
        ];
        all.into_iter().filter(|(_, old, new)| old != new).collect()
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut all = BTreeMap::<String, Value>::deserialize(from)?;
        // A setting that is off equals one that older runs lack, so a new one ends no series.
        let is_off = |value: &Value| value.is_null() || value == false || value == 0 || value == "";
        all.retain(|name, value| name != "rounds" && !is_off(value));
        Ok(Self(all))
    }
}

impl Settings {
    pub(crate) fn describe(&self) -> String {
        let one = |(name, value): (&String, &Value)| {
            let name = printable(name).replace('_', " ");
            match value {
                Value::Bool(true) => name,
                Value::String(text) => format!("{name} {text}"),
                other => format!("{name} {other}"),
            }
        };
        self.0.iter().map(one).collect::<Vec<_>>().join(", ")
    }
}

impl Group {
    pub(crate) fn ratio_of(&self, contender: &Contender) -> Option<f64> {
        let verdict = self.results.iter().find(|verdict| verdict.contender == contender.label)?;
        verdict.ratio.filter(|&ratio| ratio > 0.0)
    }
}
