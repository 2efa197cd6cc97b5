//! When to give memory back. It follows the number of nodes, so it needs no timer.

/// About 2 MiB. Less is not worth faulting in again.
const FIRST_FALL: usize = 8192;
const LAST_FALL: usize = 32;

#[derive(Default)]
pub(super) struct Watermark {
    /// The most nodes since memory was last given back.
    high: usize,
    /// No more have come since. The last few nodes of many can each keep pages in use.
    is_falling: bool,
}

impl Watermark {
    /// Notes a fall in the number of nodes, and returns whether to give memory back. That is so
    /// each time the number has halved, so the cost stays in proportion to what was freed.
    pub(super) fn falls(&mut self, before: usize, after: usize) -> bool {
        if before > self.high {
            *self = Self { high: before, is_falling: false };
        }
        let least = if self.is_falling { LAST_FALL } else { FIRST_FALL };
        let is_due = after <= self.high / 2 && self.high - after >= least;
        if is_due {
            *self = Self { high: after, is_falling: true };
        }
        is_due
    }
}

#[test]
fn only_a_great_fall_gives_memory_back_and_that_seldom() {
    let mut watermark = Watermark::default();
    let mut shrinks_from =
        |most| Vec::from_iter((1..most).rev().filter(|&n| watermark.falls(n + 1, n)));
    assert_eq!(shrinks_from(1 << 20), Vec::from_iter((5..20).rev().map(|bits| 1 << bits)));
    for _ in 0..10 {
        assert_eq!(shrinks_from(FIRST_FALL), []);
    }
}
