//! A set of bytes of a blob.

use std::collections::BTreeMap;
use std::ops::Range;

/// From the start of each stretch to its end. No two touch.
#[derive(Default)]
pub(super) struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    pub(super) fn add(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&from, &to)) = self.0.range(..=end).next_back().filter(|it| *it.1 >= start)
        {
            (start, end) = (start.min(from), end.max(to));
            self.0.remove(&from);
        }
        self.0.insert(start, end);
    }

    pub(super) fn remove(&mut self, Range { start, end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&from, &to)) = self.0.range(..end).next_back().filter(|it| *it.1 > start) {
            self.0.remove(&from);
            self.0.extend([(from, start), (end, to)].into_iter().filter(|(from, to)| from < to));
        }
    }

    /// The first stretch of `range` that the set lacks.
    pub(super) fn gap(&self, range: Range<u64>) -> Option<Range<u64>> {
        let before = self.0.range(..=range.start).next_back();
        let start = before.map_or(range.start, |(_, &to)| to.max(range.start));
        let end = self.0.range(start..).next().map_or(range.end, |(&from, _)| from.min(range.end));
        (start < end).then_some(start..end)
    }

    /// How many bytes the set has without a gap just before `at`.
    pub(super) fn run_before(&self, at: u64) -> u64 {
        let last = self.0.range(..at).next_back().filter(|it| *it.1 >= at);
        last.map_or(0, |(&from, _)| at - from)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.0.iter().map(|(from, to)| to - from).sum()
    }
}

#[test]
fn fuzzed_ranges_agree_with_a_bitmap() {
    plyfs_fuzz::Fuzzer::text("ranges", &["0az1ck0bm1AZ0Cf1gh"]).run(|steps| {
        let (mut ranges, mut bits) = (Ranges::default(), [false; 256]);
        for step in steps.chunks_exact(3).take(200) {
            let (adds, start, end) = (step[0] % 2 == 0, step[1].min(step[2]), step[1].max(step[2]));
            let range = u64::from(start)..u64::from(end);
            let has = |at: &u64| bits[*at as usize];
            let first = range.clone().find(|at| !has(at));
            let gap = first.map(|first| first..(first..range.end).find(has).unwrap_or(range.end));
            assert_eq!(ranges.gap(range.clone()), gap);
            let run = (0..range.start).rev().take_while(has).count();
            assert_eq!(ranges.run_before(range.start), run as u64);
            if adds {
                ranges.add(range)
            } else {
                ranges.remove(range)
            }
            bits[start.into()..end.into()].fill(adds);
            assert_eq!(ranges.bytes(), bits.iter().filter(|&&bit| bit).count() as u64);
        }
        steps.len() % 3 == 0
    });
}
