//! Samples reduced to figures and verdicts. This is also the JSON format.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::args::{Kind, STANDARD_FILES, STANDARD_LAYERS};
use crate::catalogue::CATALOGUE;
use crate::comparison::{self, Duel, Overhead};
use crate::contender::Contender;
use crate::environment::Environment;
use crate::server::Requests;
use crate::stats;
use crate::trial::Sample;
use crate::workload::{Group, Timed, Workload};

pub(crate) const FORMAT_VERSION: u32 = 1;

/// One workload's samples, by contender.
pub(crate) struct Results {
    pub(crate) workload: &'static Workload,
    samples: Vec<Vec<Sample>>,
}

impl Results {
    pub(crate) fn new(workload: &'static Workload, contenders: usize) -> Self {
        Self { workload, samples: (0..contenders).map(|_| Vec::new()).collect() }
    }

    /// Refuses a sample that did other work than those before it.
    pub(crate) fn add(&mut self, contender: usize, sample: Sample) -> Result<()> {
        if let Some(earlier) = self.samples.iter().flatten().next() {
            let (seen, expected) = (sample.pass.tally, earlier.pass.tally);
            ensure!(seen == expected, "counted {seen:?}, but an earlier pass {expected:?}");
        }
        self.samples[contender].push(sample);
        Ok(())
    }
}

/// Besides the rounds, all that changes what a workload's time means.
#[derive(Default, Serialize)]
pub(crate) struct Settings {
    pub(crate) rounds: usize,
    pub(crate) layers: usize,
    pub(crate) files: usize,
    /// Whether plyfs has its lower layers as an image.
    pub(crate) image: bool,
    pub(crate) busy_cores: usize,
    pub(crate) upper_filesystem: String,
    pub(crate) plyfs_options: String,
}

#[derive(Serialize)]
pub(crate) struct Report {
    version: u32,
    pub(crate) environment: Environment,
    pub(crate) settings: Settings,
    pub(crate) contenders: Vec<Contender>,
    pub(crate) workloads: Vec<Row>,
    pub(crate) groups: Vec<Summary>,
    pub(crate) against_peers: Vec<Duel>,
    pub(crate) kernel_against_bare: Vec<Overhead>,
    /// Whether no warm pass sent any plyfs a request; absent if none was counted.
    pub(crate) warm_is_silent: Option<bool>,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) group: Group,
    /// Whose time the ratios are to.
    baseline: Kind,
    pub(crate) target: Option<f64>,
    #[serde(skip)]
    is_aside: bool,
    items: usize,
    bytes: usize,
    /// In the order of the contenders.
    pub(crate) results: Vec<Figures>,
}

#[derive(Serialize)]
pub(crate) struct Figures {
    contender: String,
    samples_ms: Vec<f64>,
    pub(crate) median_ms: Option<f64>,
    pub(crate) spread: Option<f64>,
    /// This median over the baseline's.
    pub(crate) ratio: Option<f64>,
    /// Given only for plyfs, and for a workload with a target of its own on the standard corpus.
    pub(crate) met: Option<bool>,
    /// Given only for build steps.
    pub(crate) steps_per_hour: Option<f64>,
    /// With the programs that the caller ran.
    pub(crate) caller_cpu_ms: Option<f64>,
    pub(crate) server_cpu_ms: Option<f64>,
    /// The largest resident size in any round: the server's, or that of any process of a job.
    pub(crate) peak_memory_bytes: Option<u64>,
    /// From the round that sent the most.
    pub(crate) requests: Option<Requests>,
}

#[derive(Serialize)]
pub(crate) struct Summary {
    pub(crate) group: Group,
    pub(crate) target: Option<f64>,
    pub(crate) results: Vec<Verdict>,
}

#[derive(Serialize)]
pub(crate) struct Verdict {
    contender: String,
    pub(crate) ratio: Option<f64>,
    /// Given only for plyfs, and for the whole group on the standard corpus.
    pub(crate) met: Option<bool>,
}

impl Report {
    pub(crate) fn new(
        environment: Environment,
        settings: Settings,
        contenders: Vec<Contender>,
        results: &[Results],
    ) -> Self {
        let standard = (settings.files, settings.layers, settings.busy_cores)
            == (STANDARD_FILES, STANDARD_LAYERS, 0);
        let workloads: Vec<_> =
            results.iter().map(|each| Row::new(each, &contenders, standard)).collect();
        let groups = Group::ALL
            .into_iter()
            .filter_map(|group| Summary::new(group, &workloads, &contenders, standard))
            .collect();
        let warm_is_silent = workloads
            .iter()
            .filter(|row| row.group == Group::Warm)
            .flat_map(|row| &row.results)
            .filter_map(|figures| figures.requests.as_ref().map(Requests::is_empty))
            .reduce(|a, b| a && b);
        Self {
            version: FORMAT_VERSION,
            against_peers: comparison::duels(&workloads, &contenders),
            kernel_against_bare: comparison::overheads(&workloads, &contenders),
            environment,
            settings,
            contenders,
            workloads,
            groups,
            warm_is_silent,
        }
    }
}

impl Row {
    fn new(results: &Results, contenders: &[Contender], standard: bool) -> Self {
        let &Workload { group, target, timed, is_aside, .. } = results.workload;
        let baseline = contenders.iter().position(|contender| contender.kind == group.baseline());
        let baseline = baseline
            .and_then(|at| median_ms(&results.samples[at], |sample| Some(sample.pass.elapsed)));
        let first = results.samples.iter().flatten().next();
        let tally = first.map(|sample| sample.pass.tally).unwrap_or_default();
        let figures = |(contender, samples): (&Contender, &Vec<Sample>)| {
            let figures = Figures::new(&contender.label, samples, baseline);
            let judged = figures.ratio.filter(|_| standard && contender.kind == Kind::Plyfs);
            let steps_ms = figures.median_ms.filter(|_| timed == Timed::BuildSteps);
            Figures {
                met: judged.zip(target).map(|(ratio, target)| ratio <= target),
                steps_per_hour: steps_ms.map(|ms| tally.items as f64 * 3_600_000.0 / ms),
                ..figures
            }
        };
        Self {
            name: results.workload.to_string(),
            group,
            baseline: group.baseline(),
            target,
            is_aside,
            items: tally.items,
            bytes: tally.bytes,
            results: contenders.iter().zip(&results.samples).map(figures).collect(),
        }
    }
}

impl Figures {
    fn new(contender: &str, samples: &[Sample], baseline_ms: Option<f64>) -> Self {
        let samples_ms: Vec<_> = samples.iter().map(|sample| in_ms(sample.pass.elapsed)).collect();
        let median = stats::median(&samples_ms);
        let requests = samples.iter().filter_map(|sample| sample.requests.as_ref());
        Self {
            contender: contender.to_owned(),
            median_ms: median,
            spread: stats::spread(&samples_ms),
            ratio: median.zip(baseline_ms).map(|(own, baseline)| own / baseline),
            met: None,
            steps_per_hour: None,
            caller_cpu_ms: median_ms(samples, |sample| Some(sample.pass.cpu)),
            server_cpu_ms: median_ms(samples, |sample| sample.server_cpu),
            peak_memory_bytes: samples.iter().filter_map(|sample| sample.peak_memory).max(),
            requests: requests.max_by_key(|counts| counts.values().sum::<u64>()).cloned(),
            samples_ms,
        }
    }
}

impl Summary {
    fn new(group: Group, rows: &[Row], contenders: &[Contender], standard: bool) -> Option<Self> {
        let whole = whole_group(group, rows);
        let rows: Vec<_> = rows.iter().filter(|row| row.group == group && !row.is_aside).collect();
        let verdict = |(index, contender): (usize, &Contender)| {
            let ratios: Vec<_> = rows.iter().filter_map(|row| row.results[index].ratio).collect();
            let ratio = group_ratio(group, &ratios);
            let judged = whole && standard && contender.kind == Kind::Plyfs;
            Verdict {
                contender: contender.label.clone(),
                ratio,
                met: ratio
                    .filter(|_| judged)
                    .zip(group.target())
                    .map(|(ratio, most)| ratio <= most),
            }
        };
        (!rows.is_empty()).then(|| Self {
            group,
            target: group.target(),
            results: contenders.iter().enumerate().map(verdict).collect(),
        })
    }
}

pub(crate) fn whole_group(group: Group, rows: &[Row]) -> bool {
    let ran = rows.iter().filter(|row| row.group == group).count();
    ran == CATALOGUE.iter().filter(|each| each.group == group).count()
}

/// The mount target holds for each size of tree, so its worst ratio counts.
fn group_ratio(group: Group, ratios: &[f64]) -> Option<f64> {
    match group {
        Group::Mount => ratios.iter().copied().reduce(f64::max),
        _ => stats::geometric_mean(ratios),
    }
}

fn median_ms(samples: &[Sample], time: impl Fn(&Sample) -> Option<Duration>) -> Option<f64> {
    stats::median(&samples.iter().filter_map(time).map(in_ms).collect::<Vec<_>>())
}

fn in_ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

#[cfg(test)]
mod tests;
