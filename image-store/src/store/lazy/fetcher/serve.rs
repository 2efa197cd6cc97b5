//! Answering orders, each on a thread of its own.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use parking_lot::MutexGuard;

use super::Fetcher;
use super::state::{State, Want};
use crate::error::refuse;
use crate::oci::Digest;
use crate::store::lazy::orders::{Order, PATIENCE, Reply, TICK};

const LONGEST_ORDER: u64 = 4096;
/// Fewer bytes than this do not count as progress.
const STEP: u64 = 64 << 10;

type Guard<'a> = MutexGuard<'a, State>;

impl Fetcher {
    pub(super) fn take_orders(self: &Arc<Self>, listener: &UnixListener) {
        for client in listener.incoming() {
            // A client whose connection is dropped tries again.
            if let Err(error) = client.and_then(|client| self.spawn(move |it| it.answer(&client))) {
                tracing::warn!("cannot take an order: {error}");
                thread::sleep(TICK);
            }
        }
    }

    fn answer(&self, client: &UnixStream) {
        let mut line = String::new();
        let read = (client.set_read_timeout(Some(*PATIENCE)))
            .and(client.set_write_timeout(Some(*PATIENCE)))
            .and_then(|()| BufReader::new(client.take(LONGEST_ORDER)).read_line(&mut line));
        // One who sends nothing only wants a fetcher to run.
        let Ok(1..) = read else { return };
        let mut state = self.state.lock();
        state.orders += 1;
        let outcome = match serde_json::from_str(&line) {
            Ok(Order::Connect(origin)) => {
                MutexGuard::unlocked(&mut state, || self.registries.get(&origin.into()).map(drop))
            }
            Ok(Order::Look { bytes, requests }) => {
                state.counters.fetched_bytes += bytes;
                state.counters.requests += requests;
                state.look().inspect(|()| _ = self.work.notify_all())
            }
            Ok(Order::Bytes { manifest, key, range, is_bad }) => {
                self.bring(&mut state, client, Want { manifest, key, range }, is_bad)
            }
            Ok(Order::Finish { manifest }) => self.bring_all(&mut state, client, manifest),
            Err(error) => Err(error.into()),
        };
        state.orders -= 1;
        drop(state);
        // The client may have gone, and then wants no answer.
        drop(reply(
            client,
            &outcome.map_or_else(|it| Reply::Failed(it.to_string()), |()| Reply::Done),
        ));
    }

    fn bring(
        &self,
        state: &mut Guard<'_>,
        client: &UnixStream,
        want: Want,
        is_bad: bool,
    ) -> io::Result<()> {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let Want { manifest, key, ref range } = want;
        let is_sealed = |state: &State| state.blobs.get(&key).is_some_and(|blob| blob.is_sealed);
        if is_bad {
            state.counters.errors += 1;
            self.wait(state, client, |state| Ok(is_sealed(state).then_some((0, None))))?;
        }
        if !state.images.contains_key(&manifest) {
            state.load(manifest)?;
        }
        let mut pending = state.images.get(&manifest).into_iter().flat_map(|image| &image.pending);
        // Else the store has the whole blob.
        let Some(layer) = pending.find(|layer| layer.lazy.key == key) else { return Ok(()) };
        let (digest, range) = (layer.blob.digest, range.clone());
        if range.is_empty() || range.end > layer.blob.size {
            return Err(refuse("the layer has no such range"));
        }
        let blob = state.open_blob(key, digest)?;
        blob.was_wanted = true;
        if let Some(partial) = blob.partial.as_mut().filter(|_| is_bad) {
            partial.forget(range.clone())?;
        }
        if blob.has(range.clone()) {
            return Ok(());
        }
        let (number, start) = (NUMBERS.fetch_add(1, Relaxed), Instant::now());
        state.wants.insert(number, want);
        self.work.notify_all();
        let waited = self.wait(state, client, |state| {
            let Some(image) = state.images.get(&manifest) else { return Ok(None) };
            let trouble = image.troubles.get(&key).map(|trouble| trouble.cause.clone());
            Ok(state
                .blobs
                .get(&key)
                .is_some_and(|blob| !blob.has(range.clone()))
                .then_some((0, trouble)))
        });
        state.wants.remove(&number);
        state.counters.waits += 1;
        state.counters.waited_seconds += start.elapsed().as_secs_f64();
        waited
    }

    fn bring_all(
        &self,
        state: &mut Guard<'_>,
        client: &UnixStream,
        manifest: Digest,
    ) -> io::Result<()> {
        state.load(manifest)?;
        state.images.entry(manifest).and_modify(|image| image.waiters += 1);
        self.work.notify_all();
        let mut busy_ticks = 0;
        let waited = self.wait(state, client, |state| {
            let Some(image) = state.images.get(&manifest) else { return Ok(None) };
            if let Some(failure) = &image.failure {
                return Err(refuse(failure));
            }
            busy_ticks += u64::from(state.is_finishing);
            let trouble = image.troubles.values().next().map(|trouble| trouble.cause.clone());
            Ok(Some((image.progress / STEP + busy_ticks, trouble)))
        });
        state
            .images
            .entry(manifest)
            .and_modify(|image| image.waiters = image.waiters.saturating_sub(1));
        waited
    }

    /// Waits as long as `status` gives the progress and the trouble to tell the client, and that listens.
    fn wait(
        &self,
        state: &mut Guard<'_>,
        client: &UnixStream,
        mut status: impl FnMut(&State) -> io::Result<Option<(u64, Option<String>)>>,
    ) -> io::Result<()> {
        let mut next_word = Instant::now() + TICK;
        while let Some((progress, trouble)) = status(state)? {
            if Instant::now() < next_word {
                self.progress.wait_until(state, next_word);
                continue;
            }
            MutexGuard::unlocked(state, || reply(client, &Reply::Waiting { progress, trouble }))?;
            next_word = Instant::now() + TICK;
        }
        Ok(())
    }
}

fn reply(mut client: &UnixStream, reply: &Reply) -> io::Result<()> {
    client.write_all(&[serde_json::to_vec(reply)?, b"\n".into()].concat())
}
