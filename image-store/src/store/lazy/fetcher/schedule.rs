//! Which range to ask for next: what programs wait for, then what a recorded run read, then the rest.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::{Blob, Image, Pending, Purpose, State};
use crate::oci::Digest;
use crate::store::lazy::plan::Origin;

/// A request brings this much beyond what is wanted. At 100 Mbit/s and 20 ms, that arrives while
/// the program's next request is on its way.
const NEIGHBOURS: u64 = 256 << 10;
/// A program that reads on and on gets up to this much ahead.
const MOST_AHEAD: u64 = 4 << 20;
const EXPECTED_SLICE: u64 = 32 << 20;
const EXPECTED_AT_ONCE: usize = 4;
/// The rest waits until programs have not needed the network for this long.
const QUIET: Duration = Duration::from_secs(1);
/// A request for the rest is sized to take this long, since a program's must share the line with it.
const SLICE_TIME: Duration = Duration::from_millis(300);
const SLICES: Range<u64> = 512 << 10..64 << 20;
/// Of the rest, while someone waits for a whole image.
const AWAITED_AT_ONCE: usize = 4;

/// A range that is claimed until [`State::release`].
pub(super) struct Request {
    pub(super) manifest: Digest,
    pub(super) origin: Arc<Origin>,
    pub(super) layer: Pending,
    pub(super) range: Range<u64>,
    pub(super) purpose: Purpose,
}

impl Blob {
    /// The first stretch of `range` that has neither arrived nor been asked for.
    fn unclaimed(&self, mut range: Range<u64>) -> Option<Range<u64>> {
        loop {
            let gap = self.partial.as_ref()?.arrived.gap(range.clone())?;
            match self.claims.iter().find(|claim| claim.contains(&gap.start)) {
                Some(claim) => range.start = claim.end,
                None => {
                    let starts = self.claims.iter().map(|claim| claim.start);
                    return Some(
                        gap.start..starts.filter(|&at| at > gap.start).fold(gap.end, u64::min),
                    );
                }
            }
        }
    }
}

impl State {
    pub(super) fn claim_next(&mut self) -> Option<Request> {
        let request = self.wanted().or_else(|| self.expected()).or_else(|| self.rest())?;
        self.blobs.get_mut(&request.layer.lazy.key)?.claims.push(request.range.clone());
        *self.requests.entry(request.purpose).or_default() += 1;
        self.counters.requests += 1;
        Some(request)
    }

    /// Ends a request, which brought all that it asked for in `took`, or else failed.
    pub(super) fn release(&mut self, request: &Request, took: Option<Duration>) {
        if let Some(Blob { claims, .. }) = self.blobs.get_mut(&request.layer.lazy.key)
            && let Some(at) = claims.iter().position(|claim| *claim == request.range)
        {
            claims.swap_remove(at);
        }
        *self.requests.entry(request.purpose).or_default() -= 1;
        match (request.purpose, took) {
            (Purpose::Rest, Some(took))
                if request.range.end - request.range.start >= self.slice =>
            {
                let factor = SLICE_TIME.div_duration_f64(took).min(4.0);
                self.slice = (self.slice.max(SLICES.start) as f64 * factor) as u64;
                self.slice = self.slice.min(SLICES.end);
            }
            (Purpose::Rest, _) | (_, None) => {}
            _ => self.last_urgent = Instant::now(),
        }
    }

    fn wanted(&self) -> Option<Request> {
        self.wants.values().find_map(|want| {
            let image = self.images.get(&want.manifest)?;
            let layer = image.pending.iter().find(|layer| layer.lazy.key == want.key)?;
            self.request((want.manifest, image), layer, Purpose::Wanted, |blob| {
                let start = blob.unclaimed(want.range.clone())?.start;
                let behind = blob.partial.as_ref()?.arrived.run_before(start);
                let end = start.saturating_add((behind / 2).min(MOST_AHEAD));
                let end = end.max(want.range.end.saturating_add(NEIGHBOURS));
                let expected = layer.lazy.first_bytes.min(start.saturating_add(EXPECTED_SLICE));
                blob.unclaimed(start..end.max(expected).min(layer.blob.size))
            })
        })
    }

    fn expected(&self) -> Option<Request> {
        (self.under_way(Purpose::Expected) < EXPECTED_AT_ONCE).then_some(())?;
        self.ahead(Purpose::Expected, EXPECTED_SLICE, |image, layer, blob| {
            (image.is_due() || blob.was_wanted).then_some(layer.lazy.first_bytes)
        })
    }

    fn rest(&self) -> Option<Request> {
        let is_urgent = !self.wants.is_empty() || self.under_way(Purpose::Expected) > 0;
        let is_awaited = self.images.values().any(|image| image.waiters > 0);
        let is_quiet = !is_urgent && self.last_urgent.elapsed() >= QUIET;
        let most = if is_awaited && !is_urgent {
            AWAITED_AT_ONCE
        } else {
            usize::from(is_quiet || is_awaited)
        };
        (self.under_way(Purpose::Rest) < most).then_some(())?;
        self.ahead(Purpose::Rest, self.slice.max(SLICES.start), |image, layer, _| {
            (image.is_due() && (image.waiters > 0 || !is_awaited)).then_some(layer.blob.size)
        })
    }

    /// At most `most` bytes of the first layer that lacks some before the `end` that it is given.
    fn ahead(
        &self,
        purpose: Purpose,
        most: u64,
        end: impl Fn(&Image, &Pending, &Blob) -> Option<u64>,
    ) -> Option<Request> {
        self.images.iter().find_map(|(&manifest, image)| {
            let mut layers =
                image.pending.iter().filter(|layer| !image.has_given_up(layer.lazy.key));
            layers.find_map(|layer| {
                self.request((manifest, image), layer, purpose, |blob| {
                    let gap = blob.unclaimed(0..end(image, layer, blob)?)?;
                    Some(gap.start..gap.end.min(gap.start.saturating_add(most)))
                })
            })
        })
    }

    /// Unless the layer's last request failed too short a time ago.
    fn request(
        &self,
        (manifest, image): (Digest, &Image),
        layer: &Pending,
        purpose: Purpose,
        range: impl FnOnce(&Blob) -> Option<Range<u64>>,
    ) -> Option<Request> {
        let blob = self.blobs.get(&layer.lazy.key)?;
        // One request at a time finds out whether the trouble is over.
        let is_held = image.troubles.get(&layer.lazy.key).is_some_and(|trouble| {
            Instant::now() < trouble.not_before
                || purpose != Purpose::Wanted && !blob.claims.is_empty()
        });
        let range = range(blob).filter(|_| !is_held)?;
        Some(Request {
            manifest,
            origin: image.origin.clone(),
            layer: layer.clone(),
            range,
            purpose,
        })
    }

    fn under_way(&self, purpose: Purpose) -> usize {
        self.requests.get(&purpose).copied().unwrap_or(0)
    }
}
