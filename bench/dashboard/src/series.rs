//! The runs regrouped by workload and settings.

use std::collections::HashMap;

use crate::history::{Contender, Figures, Kind, Run, Settings, Workload};
use crate::stats::{self, Band};

/// Other labels name builds that someone tried out, and mean something else in every run.
const WATCHED_LABEL: &str = "plyfs";

/// One workload with one choice of settings.
pub(crate) struct Series<'a> {
    /// Its anchor in the page.
    pub(crate) id: String,
    pub(crate) name: &'a str,
    pub(crate) group: &'a str,
    pub(crate) settings: &'a Settings,
    /// At least one, the oldest first.
    pub(crate) points: Vec<Point<'a>>,
}

/// One workload in one run.
#[derive(Clone, Copy)]
pub(crate) struct Point<'a> {
    pub(crate) run: &'a Run,
    workload: &'a Workload,
}

/// The whole jobs, which are what users feel, and then the rest in the order in which they first ran.
pub(crate) fn collect(runs: &[Run]) -> Vec<Series<'_>> {
    let (mut all, mut places) = (Vec::new(), HashMap::new());
    for run in runs {
        let settings = &run.settings;
        for workload in &run.workloads {
            let Workload { name, group, .. } = workload;
            let place = *places.entry((name, &settings.0)).or_insert(all.len());
            if place == all.len() {
                all.push(Series { id: format!("w{place}"), name, group, settings, points: vec![] });
            }
            all[place].points.push(Point { run, workload });
        }
    }
    all.sort_by_key(|series| series.newest().baseline_kind() != Kind::Bare);
    all
}

/// Each contender once, plyfs first.
pub(crate) fn contenders<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<&'a Contender> {
    let mut all: Vec<_> = runs.into_iter().flat_map(|run| &run.contenders).collect();
    all.sort_by_key(|each| (each.kind, !is_watched(each), &each.label));
    all.dedup();
    all
}

pub(crate) fn is_watched(contender: &Contender) -> bool {
    contender.kind == Kind::Plyfs && contender.label == WATCHED_LABEL
}

impl<'a> Series<'a> {
    pub(crate) fn newest(&self) -> Point<'a> {
        self.points[self.points.len() - 1]
    }
}

impl<'a> Point<'a> {
    pub(crate) fn watched(self) -> Option<&'a Contender> {
        self.run.contenders.iter().find(|contender| is_watched(contender))
    }

    pub(crate) fn figures(self, contender: &Contender) -> Option<&'a Figures> {
        self.workload.results.iter().find(|figures| figures.contender == contender.label)
    }

    /// In the order of the rounds. A time must have a logarithm.
    pub(crate) fn samples(self, contender: &Contender) -> Option<&'a [f64]> {
        let samples = &self.figures(contender)?.samples_ms[..];
        let usable = samples.iter().all(|ms| (1e-9..1e12).contains(ms));
        (usable && !samples.is_empty()).then_some(samples)
    }

    pub(crate) fn time(self, contender: &Contender) -> Option<Band> {
        self.samples(contender).map(Band::of)
    }

    pub(crate) fn baseline_kind(self) -> Kind {
        self.workload.baseline.unwrap_or(Kind::Kernel)
    }

    fn baseline(self) -> Option<&'a [f64]> {
        self.samples(self.run.contenders.iter().find(|each| each.kind == self.baseline_kind())?)
    }

    /// Each round's time over the baseline's, which ran moments apart and met the same disturbances.
    pub(crate) fn paired_ratios(self, contender: &Contender) -> Option<Vec<f64>> {
        let pairs = self.samples(contender)?.iter().zip(self.baseline()?);
        Some(pairs.map(|(own, baseline)| own / baseline).collect())
    }

    /// The ratio as `bench/run` prints it, amid the middle half of the rounds' ratios.
    pub(crate) fn ratio(self, contender: &Contender) -> Option<Band> {
        let baseline = stats::median(self.baseline()?);
        let middle = stats::median(self.samples(contender)?) / baseline;
        let Band { low, high, .. } = Band::of(&self.paired_ratios(contender)?);
        Some(Band { low: low.min(middle), middle, high: high.max(middle) })
    }
}
