//! Samples reduced to figures and verdicts. This is also the JSON format.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::args::{Kind, STANDARD_FILES, STANDARD_LAYERS};
use crate::contender::Contender;
use crate::environment::Environment;
use crate::server::Requests;
use crate::stats;
use crate::trial::Sample;
use crate::workload::{CATALOGUE, Group, Workload};

const FORMAT_VERSION: u32 = 1;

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
            let (seen, expected) = (sample.tally, earlier.tally);
            ensure!(seen == expected, "counted {seen:?}, but an earlier pass {expected:?}");
        }
        self.samples[contender].push(sample);
        Ok(())
    }
}

#[derive(Serialize)]
pub(crate) struct Settings {
    pub(crate) rounds: usize,
    pub(crate) layers: usize,
    pub(crate) files: usize,
}

#[derive(Serialize)]
pub(crate) struct Report {
    version: u32,
    pub(crate) environment: Environment,
    pub(crate) settings: Settings,
    pub(crate) contenders: Vec<Contender>,
    pub(crate) workloads: Vec<Row>,
    pub(crate) groups: Vec<Summary>,
    /// Whether no warm pass sent any plyfs a request; absent if none was counted.
    pub(crate) warm_is_silent: Option<bool>,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) group: Group,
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
    /// This median over the kernel's.
    pub(crate) ratio: Option<f64>,
    caller_cpu_ms: Option<f64>,
    pub(crate) server_cpu_ms: Option<f64>,
    /// From the round that sent the most.
    pub(crate) requests: Option<Requests>,
}

#[derive(Serialize)]
pub(crate) struct Summary {
    pub(crate) group: Group,
    pub(crate) target: f64,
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
        let workloads: Vec<_> = results.iter().map(|each| Row::new(each, &contenders)).collect();
        let standard = (settings.files, settings.layers) == (STANDARD_FILES, STANDARD_LAYERS);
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
    fn new(results: &Results, contenders: &[Contender]) -> Self {
        let baseline = contenders
            .iter()
            .position(|contender| contender.kind == Kind::Kernel)
            .and_then(|kernel| median_ms(&results.samples[kernel], |sample| Some(sample.elapsed)));
        let first = results.samples.iter().flatten().next();
        let tally = first.map(|sample| sample.tally).unwrap_or_default();
        Self {
            name: results.workload.to_string(),
            group: results.workload.group,
            items: tally.items,
            bytes: tally.bytes,
            results: (contenders.iter().zip(&results.samples))
                .map(|(contender, samples)| Figures::new(&contender.label, samples, baseline))
                .collect(),
        }
    }
}

impl Figures {
    fn new(contender: &str, samples: &[Sample], baseline_ms: Option<f64>) -> Self {
        let samples_ms: Vec<_> = samples.iter().map(|sample| in_ms(sample.elapsed)).collect();
        let median = stats::median(&samples_ms);
        let requests = samples.iter().filter_map(|sample| sample.requests.as_ref());
        Self {
            contender: contender.to_owned(),
            median_ms: median,
            spread: stats::spread(&samples_ms),
            ratio: median.zip(baseline_ms).map(|(own, baseline)| own / baseline),
            caller_cpu_ms: median_ms(samples, |sample| sample.caller_cpu),
            server_cpu_ms: median_ms(samples, |sample| sample.server_cpu),
            requests: requests.max_by_key(|counts| counts.values().sum::<u64>()).cloned(),
            samples_ms,
        }
    }
}

impl Summary {
    fn new(group: Group, rows: &[Row], contenders: &[Contender], standard: bool) -> Option<Self> {
        let rows: Vec<_> = rows.iter().filter(|row| row.group == group).collect();
        let whole = rows.len() == CATALOGUE.iter().filter(|each| each.group == group).count();
        let verdict = |(index, contender): (usize, &Contender)| {
            let ratios: Vec<_> = rows.iter().filter_map(|row| row.results[index].ratio).collect();
            let ratio = group_ratio(group, &ratios);
            let judged = whole && standard && contender.kind == Kind::Plyfs;
            Verdict {
                contender: contender.label.clone(),
                ratio,
                met: ratio.filter(|_| judged).map(|ratio| ratio <= group.target()),
            }
        };
        (!rows.is_empty()).then(|| Self {
            group,
            target: group.target(),
            results: contenders.iter().enumerate().map(verdict).collect(),
        })
    }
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
mod tests {
    use clap::Parser;

    use super::*;
    use crate::args::Args;
    use crate::driver::Tally;
    use crate::{contender, workload};

    /// A report in which the kernel always takes 1 s, and plyfs `seconds` for each workload in turn.
    /// Only the last of three rounds sends `requests`.
    fn report(only: &str, files: usize, seconds: &[u64], requests: &[(&str, u64)]) -> Report {
        let args = Args::parse_from(["", "--contenders=kernel,plyfs", "--plyfs=/bin/sh"]);
        let sample = |seconds, requests| Sample {
            elapsed: Duration::from_secs(seconds),
            requests,
            ..Sample::default()
        };
        let mut all = Vec::new();
        for (workload, &own) in workload::select(&[only.into()]).unwrap().into_iter().zip(seconds) {
            let mut results = Results::new(workload, 2);
            for sent in [&[], &[], requests] {
                let sent = sent.iter().map(|&(name, count)| (name.into(), count)).collect();
                results.add(0, sample(1, None)).unwrap();
                results.add(1, sample(own, Some(sent))).unwrap();
            }
            all.push(results);
        }
        let settings = Settings { rounds: 3, layers: STANDARD_LAYERS, files };
        Report::new(Environment::default(), settings, contender::from_args(&args).unwrap(), &all)
    }

    fn met(only: &str, files: usize, seconds: &[u64]) -> Option<bool> {
        report(only, files, seconds, &[]).groups[0].results[1].met
    }

    #[test]
    fn a_group_is_judged_by_its_geometric_mean() {
        assert_eq!(met("cold", STANDARD_FILES, &[1, 1, 25, 25]), Some(true));
        assert_eq!(met("cold", STANDARD_FILES, &[1, 1, 49, 49]), Some(false));
    }

    #[test]
    fn mounting_is_judged_by_its_worst_tree() {
        assert_eq!(met("mount", STANDARD_FILES, &[1, 3]), Some(true));
        assert_eq!(met("mount", STANDARD_FILES, &[1, 4]), Some(false));
    }

    #[test]
    fn a_part_of_a_group_or_another_corpus_gets_no_verdict() {
        assert_eq!(met("cold/list", STANDARD_FILES, &[1]), None);
        assert_eq!(met("cold", 100, &[1; 4]), None);
    }

    #[test]
    fn one_request_in_one_round_breaks_the_silence() {
        let silent = |only, requests| report(only, 100, &[1], requests).warm_is_silent;
        assert_eq!(silent("warm/list", &[]), Some(true));
        assert_eq!(silent("warm/list", &[("getattr", 1)]), Some(false));
        assert_eq!(silent("cold/list", &[("getattr", 1)]), None);
    }

    #[test]
    fn a_pass_that_did_other_work_is_refused() {
        let mut results = Results::new(&CATALOGUE[0], 2);
        results.add(0, Sample::default()).unwrap();
        let tally = Tally { items: 1, bytes: 0 };
        assert!(results.add(1, Sample { tally, ..Sample::default() }).is_err());
    }
}
