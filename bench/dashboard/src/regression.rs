//! Whether plyfs has become slower, and since when.
//!
//! The rounds of one run share its luck, so a run counts as one observation and the noise is
//! measured between runs. All sums are of logarithms, in which a slowdown is a step.

use crate::history::Run;
use crate::series::{Point, Series};
use crate::stats::{self, mean, median};

/// How many runs before a step it is measured against. The short reach forgets an earlier step or
/// a wild run, and the long one is the more sensitive.
const REACHES: [usize; 3] = [LEAST_BEFORE, 10, 20];
pub(crate) const LEAST_BEFORE: usize = 5;
/// A step that is older than this many runs is the new normal.
const MOST_AFTER: usize = 30;
const LEAST_SLOWDOWN: f64 = 1.1;
/// The chance that normal noise raises an alarm, shared out among all steps of all series.
const FALSE_ALARMS: f64 = 0.05;
/// Real noise has long tails, so one run alone must stand out by this many standard errors.
const LONE_RUN: f64 = 6.0;
const LEAST_NOISE: f64 = 0.01;
/// A run is left out if other programs used this much more of the machine than they usually do.
const DISTURBED: f64 = 0.25;

#[derive(Default)]
pub(crate) struct Outcome<'a> {
    /// The worst first.
    pub(crate) regressions: Vec<Finding<'a>>,
    /// Steps that further runs must confirm.
    pub(crate) suspects: Vec<Finding<'a>>,
    pub(crate) judged: usize,
    /// Series with too few runs in their newest environment.
    pub(crate) unjudged: usize,
}

pub(crate) struct Finding<'a> {
    pub(crate) series: &'a Series<'a>,
    pub(crate) last_good: &'a Run,
    pub(crate) first_bad: &'a Run,
    pub(crate) slow_runs: usize,
    /// Before the step and after it.
    pub(crate) ratio: [f64; 2],
    pub(crate) time_ms: [f64; 2],
}

struct Observation<'a> {
    run: &'a Run,
    ratio: f64,
    /// Of the ratio, judging by this run's rounds alone.
    error: f64,
    time: f64,
}

/// Neighbouring stretches of runs, the second of which ends with the newest.
struct Step<'a, 'b> {
    sides: [&'b [Observation<'a>]; 2],
    standard_errors: f64,
    chance: f64,
}

pub(crate) fn find<'a>(all: &'a [Series<'a>]) -> Outcome<'a> {
    let observed = all.iter().map(|series| (series, observations(series)));
    let observed: Vec<_> = observed.filter(|(_, seen)| seen.len() > LEAST_BEFORE).collect();
    let judged = observed.len();
    let mut outcome = Outcome { judged, unjudged: all.len() - judged, ..Outcome::default() };
    for (series, seen) in &observed {
        let steps = steps(seen);
        let lenient = FALSE_ALARMS / steps.len() as f64;
        let strict = lenient / judged as f64;
        let likeliest = |accept: &dyn Fn(&Step) -> bool| {
            let rises = steps.iter().filter(|step| step.is_slowdown() && accept(step));
            rises.min_by(|a, b| a.chance.total_cmp(&b.chance)).map(|step| step.finding(series))
        };
        match likeliest(&|step| step.chance < strict && step.is_confirmed()) {
            Some(finding) => outcome.regressions.push(finding),
            None => outcome.suspects.extend(likeliest(&|step| step.chance < lenient)),
        }
    }
    for findings in [&mut outcome.regressions, &mut outcome.suspects] {
        findings.sort_by(|a, b| b.slowdown().total_cmp(&a.slowdown()));
    }
    outcome
}

/// The undisturbed runs in the series' newest environment.
fn observations<'a>(series: &Series<'a>) -> Vec<Observation<'a>> {
    let machine = &series.newest().run.environment.machine;
    let alike = || series.points.iter().filter(|point| point.run.environment.machine == *machine);
    let usual = median(&alike().map(|point| point.run.environment.busy).collect::<Vec<_>>());
    let calm = alike().filter(|point| point.run.environment.busy <= usual + DISTURBED);
    calm.filter_map(|&point| Observation::of(point)).collect()
}

fn steps<'a, 'b>(seen: &'b [Observation<'a>]) -> Vec<Step<'a, 'b>> {
    let mut all = Vec::new();
    for split in LEAST_BEFORE.max(seen.len().saturating_sub(MOST_AFTER))..seen.len() {
        let mut starts = REACHES.map(|reach| split.saturating_sub(reach)).to_vec();
        starts.dedup();
        all.extend(starts.iter().map(|&start| Step::new([&seen[start..split], &seen[split..]])));
    }
    all
}

impl<'a> Observation<'a> {
    fn of(point: Point<'a>) -> Option<Self> {
        let plyfs = point.watched()?;
        let ratios: Vec<_> = point.paired_ratios(plyfs)?.into_iter().map(f64::ln).collect();
        Some(Self {
            run: point.run,
            ratio: median(&ratios),
            error: stats::error_of_median(&ratios),
            time: point.time(plyfs)?.middle.ln(),
        })
    }
}

impl<'a, 'b> Step<'a, 'b> {
    fn new(sides: [&'b [Observation<'a>]; 2]) -> Self {
        let [before, after] = values(sides, |seen| seen.ratio);
        let freedom = before.len() + after.len() - 2;
        let between = ((stats::scatter(&before) + stats::scatter(&after)) / freedom as f64).sqrt();
        // A few runs can agree by luck, but are never surer than their own rounds.
        let within = median(&values(sides, |seen| seen.error)[1]);
        let noise = between.max(within).max(LEAST_NOISE);
        let error = noise * (1.0 / before.len() as f64 + 1.0 / after.len() as f64).sqrt();
        let standard_errors = (mean(&after) - mean(&before)) / error;
        Self { sides, standard_errors, chance: stats::student_tail(standard_errors, freedom) }
    }

    fn levels(&self, figure: fn(&Observation) -> f64) -> [f64; 2] {
        values(self.sides, figure).map(|side| median(&side))
    }

    /// It must be large, still be there, and not come from the kernel's getting faster.
    fn is_slowdown(&self) -> bool {
        let (ratio, time) = (self.levels(|seen| seen.ratio), self.levels(|seen| seen.time));
        let (least, after) = (LEAST_SLOWDOWN.ln(), self.sides[1]);
        let is_slow = |seen: &Observation| seen.ratio - ratio[0] >= least / 2.0;
        ratio[1] - ratio[0] >= least
            && time[1] - time[0] >= least / 2.0
            && is_slow(&after[0])
            && is_slow(&after[after.len() - 1])
    }

    /// One run is believed only if the kernel's own time shows that the machine was as usual.
    fn is_confirmed(&self) -> bool {
        let [before, after] = self.levels(|seen| seen.time - seen.ratio);
        let as_usual = (after - before).abs() < LEAST_SLOWDOWN.ln();
        self.sides[1].len() > 1 || (self.standard_errors >= LONE_RUN && as_usual)
    }

    fn finding(&self, series: &'a Series<'a>) -> Finding<'a> {
        let [before, after] = self.sides;
        Finding {
            series,
            last_good: before[before.len() - 1].run,
            first_bad: after[0].run,
            slow_runs: after.len(),
            ratio: self.levels(|seen| seen.ratio).map(f64::exp),
            time_ms: self.levels(|seen| seen.time).map(f64::exp),
        }
    }
}

fn values(sides: [&[Observation]; 2], figure: fn(&Observation) -> f64) -> [Vec<f64>; 2] {
    sides.map(|side| side.iter().map(figure).collect())
}

impl Finding<'_> {
    /// In percent.
    pub(crate) fn slowdown(&self) -> f64 {
        (self.ratio[1] / self.ratio[0] - 1.0) * 100.0
    }
}
