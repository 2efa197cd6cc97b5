//! Statistics. No slice given to these is empty.

use std::f64::consts::PI;

/// A median between its quartiles.
#[derive(Clone, Copy)]
pub(crate) struct Band {
    pub(crate) low: f64,
    pub(crate) middle: f64,
    pub(crate) high: f64,
}

impl Band {
    pub(crate) fn of(values: &[f64]) -> Self {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let [low, middle, high] = [0.25, 0.5, 0.75].map(|share| {
            let rank = share * (sorted.len() - 1) as f64;
            let below = sorted[rank as usize];
            below + rank.fract() * (sorted[rank.ceil() as usize] - below)
        });
        Self { low, middle, high }
    }
}

pub(crate) fn median(values: &[f64]) -> f64 {
    Band::of(values).middle
}

pub(crate) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The standard error of the median of normal values, from their quartiles.
pub(crate) fn error_of_median(values: &[f64]) -> f64 {
    let Band { low, high, .. } = Band::of(values);
    0.93 * (high - low) / (values.len() as f64).sqrt()
}

/// The sum of the squared distances from the mean.
pub(crate) fn scatter(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum()
}

/// The chance that Student's t with `freedom` degrees exceeds `t`, by its finite series.
pub(crate) fn student_tail(t: f64, freedom: usize) -> f64 {
    let angle = (t / (freedom as f64).sqrt()).atan();
    let (sin, cos) = angle.sin_cos();
    let odd = freedom % 2;
    let (mut term, mut sum) = (cos.powi(odd as i32), 0.0);
    for power in (odd..freedom - 1).step_by(2) {
        sum += term;
        term *= cos * cos * (power + 1) as f64 / (power + 2) as f64;
    }
    let central = if odd == 1 { (angle + sin * sum) * 2.0 / PI } else { sin * sum };
    (1.0 - central) / 2.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_agrees_with_the_printed_tables() {
        let rows = [(6.314, 1, 0.05), (3.747, 4, 0.01), (5.893, 5, 0.001), (2.086, 20, 0.025)];
        for (t, freedom, chance) in rows {
            assert!((student_tail(t, freedom) / chance - 1.0).abs() < 0.002, "{freedom}");
            assert!((student_tail(-t, freedom) + chance - 1.0).abs() < 0.001, "{freedom}");
        }
    }

    #[test]
    fn a_band_is_the_middle_half() {
        let Band { low, middle, high } = Band::of(&[4.0, 1.0, 3.0, 2.0]);
        assert_eq!([low, middle, high], [1.75, 2.5, 3.25]);
    }
}
