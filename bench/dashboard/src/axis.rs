//! A logarithmic axis. That of plotters has no ticks within a narrow range.

use std::ops::Range;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint, Ranged};

/// So that a change of one percent never looks like a cliff.
const LEAST_SPAN: f64 = 1.5;

pub(crate) struct LogAxis(Range<f64>);

impl LogAxis {
    /// With `margins`, as shares of the span, below and above the positive `values`.
    pub(crate) fn around(values: impl Iterator<Item = f64> + Clone, margins: [f64; 2]) -> Self {
        let end = |pick| values.clone().reduce(pick).unwrap_or(1.0);
        let (low, high) = (end(f64::min as fn(_, _) -> _), end(f64::max));
        let widen = (LEAST_SPAN / (high / low)).max(1.0).sqrt();
        let [below, above] = margins.map(|share| (high / low).max(LEAST_SPAN).powf(share) * widen);
        Self(low / below..high * above)
    }

    fn multiples(&self, factors: &[f64], decades: usize) -> Vec<f64> {
        let powers = self.0.start.log10().floor() as i32..=self.0.end.log10().ceil() as i32;
        let all = powers
            .step_by(decades)
            .flat_map(|power| factors.iter().map(move |factor| factor * 10f64.powi(power)));
        all.filter(|value| self.0.contains(value)).collect()
    }
}

impl Ranged for LogAxis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let share = (value / self.0.start).ln() / (self.0.end / self.0.start).ln();
        from + (f64::from(to - from) * share).round() as i32
    }

    /// The finest round values of which there are few enough.
    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let ladders: [(&[f64], _); 7] = [
            (&[1.0, 1.2, 1.4, 1.6, 1.8, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0], 1),
            (&[1.0, 1.5, 2.0, 3.0, 5.0, 7.0], 1),
            (&[1.0, 2.0, 5.0], 1),
            (&[1.0, 3.0], 1),
            (&[1.0], 1),
            (&[1.0], 2),
            (&[1.0], 4),
        ];
        let mut choices =
            ladders.iter().map(|&(factors, decades)| self.multiples(factors, decades));
        choices.find(|ticks| ticks.len() <= hint.max_num_points()).unwrap_or_default()
    }

    fn range(&self) -> Range<f64> {
        self.0.clone()
    }
}
