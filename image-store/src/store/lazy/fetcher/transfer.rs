//! Making a request, and when to try again after one has failed.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::Fetcher;
use super::schedule::Request;
use super::state::{State, Trouble};
use crate::Transfer;
use crate::registry::{Registry, Setback};
use crate::store::lazy::orders::{PATIENCE, TICK};
use crate::store::lazy::plan::Origin;

/// A registry that says nothing for this long is asked anew.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// So is one that sends less than this in that time, or its range would stay claimed for ever.
const LEAST_BYTES: u64 = 8 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// Of those that a registry asks for.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(300);

fn longest_silence() -> Duration {
    LONGEST_SILENCE.min(*PATIENCE / 3)
}

type Connection = Arc<Mutex<Option<Arc<Registry>>>>;

#[derive(Default)]
pub(super) struct Registries(Mutex<HashMap<Arc<Origin>, Connection>>);

impl Registries {
    fn connection(&self, origin: &Arc<Origin>) -> Connection {
        self.0.lock().entry(origin.clone()).or_default().clone()
    }

    pub(super) fn get(&self, origin: &Arc<Origin>) -> io::Result<Arc<Registry>> {
        let (silence, connection) = (longest_silence(), self.connection(origin));
        // Or each thread would wait for a silent registry in turn.
        let mut known = connection
            .try_lock_for(silence)
            .ok_or(io::Error::other("the registry does not answer"))?;
        if let Some(registry) = &*known {
            return Ok(registry.clone());
        }
        let how = Transfer {
            insecure: origin.insecure,
            always_verify: !origin.insecure,
            auth_files: Some(origin.auth_files.clone()),
            patience: Some(silence),
            ..Transfer::default()
        };
        Ok(known.insert(Registry::at(&origin.reference, &how)?.into()).clone())
    }

    /// The next request reads the logins and certificates again.
    fn forget(&self, origin: &Arc<Origin>) {
        drop(self.connection(origin).try_lock().and_then(|mut known| known.take()));
    }
}

impl Fetcher {
    pub(super) fn make_requests(&self) {
        let mut state = self.state.lock();
        loop {
            let Some(mut request) = state.claim_next() else {
                self.work.wait_for(&mut state, TICK);
                continue;
            };
            let start = Instant::now();
            let outcome = MutexGuard::unlocked(&mut state, || self.transfer(&mut request));
            state.release(&request, outcome.is_ok().then(|| start.elapsed()));
            if let Err(setback) = outcome
                && state.note_setback(&request, setback) > 1
            {
                MutexGuard::unlocked(&mut state, || self.registries.forget(&request.origin));
            }
            self.work.notify_all();
        }
    }

    fn transfer(&self, request: &mut Request) -> Result<(), Setback> {
        let (registry, key) = (self.registries.get(&request.origin)?, request.layer.lazy.key);
        let mut stream = registry.stream(&request.layer.blob, request.range.clone())?;
        if stream.left != request.range && !self.state.lock().claim_whole(request) {
            return Ok(());
        }
        let mut mark = (Instant::now(), stream.left.start);
        loop {
            let at = stream.left.start;
            if at - mark.1 >= LEAST_BYTES {
                mark = (Instant::now(), at);
            } else if mark.0.elapsed() > longest_silence() && !stream.left.is_empty() {
                return Err(io::Error::other("the registry is too slow").into());
            }
            let Some(piece) = stream.take()? else { return Ok(()) };
            let mut state = self.state.lock();
            state.counters.fetched_bytes += piece.len() as u64;
            let Some(partial) = state.blobs.get_mut(&key).and_then(|it| it.partial.as_mut()) else {
                return Ok(());
            };
            let had = partial.arrived.gap(at..at + piece.len() as u64).is_none();
            partial.add(at, &piece)?;
            // An answer that always breaks off before the missing bytes is no progress.
            if let Some(image) = state.images.get_mut(&request.manifest).filter(|_| !had) {
                image.troubles.remove(&key);
                image.progress += piece.len() as u64;
            }
            self.progress.notify_all();
        }
    }
}

impl State {
    /// For an answer with the whole blob, from a registry that ignores ranges. `false` if another
    /// such answer is being read.
    fn claim_whole(&mut self, request: &mut Request) -> bool {
        let whole = 0..request.layer.blob.size;
        let Some(blob) = self.blobs.get_mut(&request.layer.lazy.key) else { return false };
        let is_first = !blob.claims.contains(&whole);
        if let Some(claim) = blob.claims.iter_mut().find(|it| is_first && **it == request.range) {
            (*claim, request.range) = (whole.clone(), whole);
        }
        is_first
    }

    /// Returns how many requests for the layer have failed in a row.
    fn note_setback(&mut self, request: &Request, Setback { error, pause }: Setback) -> u32 {
        self.counters.errors += 1;
        let Some(image) = self.images.get_mut(&request.manifest) else { return 0 };
        let (now, cause) = (Instant::now(), error.to_string());
        let new = Trouble { cause: String::new(), since: now, failures: 0, not_before: now };
        let trouble = image.troubles.entry(request.layer.lazy.key).or_insert(new);
        if trouble.cause != cause {
            let (blob, source) = (request.layer.blob.digest, &request.origin.reference);
            tracing::warn!("cannot fetch the layer {blob} of {source}: {cause}");
        }
        let usual =
            (FIRST_PAUSE * (1 << trouble.failures.min(16))).min(LONGEST_PAUSE).min(*PATIENCE / 4);
        // So that the machines of a fleet do not all come back at once.
        let usual = usual.mul_f64(0.5 + f64::from(RandomState::new().hash_one(()) as u8) / 512.0);
        trouble.not_before = now + pause.unwrap_or_default().min(LONGEST_ASKED_PAUSE).max(usual);
        (trouble.cause, trouble.failures) = (cause, trouble.failures + 1);
        if trouble.failures > 1
            && image.origin == request.origin
            && let Some(next) = image.other_origins.pop_front()
        {
            image.other_origins.push_back(std::mem::replace(&mut image.origin, next));
        }
        trouble.failures
    }
}
