//! Feeds a parser with mutants of sound inputs. It must not panic, hang or take much memory.
//!
//! A test that uses this has a name that starts with `fuzzed_`, by which `ci/fuzz` finds it. Each
//! round follows from its seed alone. `PLYFS_FUZZ_SECONDS` makes a run of that length, and
//! `PLYFS_FUZZ_SEED` starts it elsewhere.

mod mutate;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use std::{env, thread};

use mutate::Samples;

/// The most that one round may hold of Rust's heap. Inputs have less than a hundredth of this.
const MOST_BYTES: u64 = 16 << 20;

/// One run over one parser.
pub struct Fuzzer {
    name: &'static str,
    samples: Samples,
    rounds: u64,
    /// A round takes milliseconds at most.
    patience: Duration,
}

impl Fuzzer {
    /// For a format in which bytes may be added and removed.
    pub fn text(name: &'static str, sound: &[impl AsRef<[u8]>]) -> Self {
        Self::new(name, Samples::new(sound, true))
    }

    /// For a format of blocks and offsets, in which bytes are only overwritten or cut off.
    pub fn blocks(name: &'static str, sound: &[impl AsRef<[u8]>]) -> Self {
        Self::new(name, Samples::new(sound, false))
    }

    fn new(name: &'static str, samples: Samples) -> Self {
        Self { name, samples, rounds: 2000, patience: Duration::from_secs(60) }
    }

    /// Sets the length of the usual short run, for a parser that is slow.
    pub fn rounds(self, rounds: u64) -> Self {
        Self { rounds, ..self }
    }

    /// `parse` says whether it took the input, and asserts what must then hold. It has to take
    /// every sound input and some mutants, and to refuse some.
    pub fn run(self, mut parse: impl FnMut(&[u8]) -> bool + Send + 'static) {
        let Self { name, samples, rounds, patience } = self;
        for sound in samples.sound() {
            assert!(parse(sound), "{name}: the sound input {} is refused", shown(sound));
        }
        let mut seeds = seeds(rounds).peekable();
        let first = *seeds.peek().expect("a run has rounds");
        let (samples, current) = (Arc::new(samples), Arc::new(AtomicU64::new(first)));
        let (sender, outcome) = channel();
        let (inputs, seed) = (samples.clone(), current.clone());
        thread::spawn(move || {
            let taken = seeds.try_fold(0, |taken, next| {
                seed.store(next, Relaxed);
                Ok(taken + u64::from(try_out(&mut parse, &inputs.mutant(next))?))
            });
            // Its folders must be gone before the process ends.
            drop(parse);
            sender.send(taken)
        });
        let taken = loop {
            let seed = current.load(Relaxed);
            match outcome.recv_timeout(patience) {
                Ok(taken) => break taken,
                Err(RecvTimeoutError::Timeout) if current.load(Relaxed) != seed => {}
                Err(RecvTimeoutError::Timeout) => break Err("hangs"),
                Err(RecvTimeoutError::Disconnected) => break Err("breaks the fuzzer"),
            }
        };
        let last = current.load(Relaxed);
        let taken = taken.unwrap_or_else(|fault| {
            panic!("{name} {fault} at PLYFS_FUZZ_SEED={last}: {}", shown(&samples.mutant(last)))
        });
        let done = last - first + 1;
        println!("fuzzed {name}: {done} inputs, {taken} taken");
        assert!((1..done).contains(&taken), "{name} takes all mutants or none");
    }
}

/// The seeds of a run: `rounds` of them, and more until the time that was asked for is up.
pub fn seeds(rounds: u64) -> impl Iterator<Item = u64> + Send {
    let first = setting("PLYFS_FUZZ_SEED").unwrap_or(0);
    let end = setting("PLYFS_FUZZ_SECONDS").map(|time| Instant::now() + Duration::from_secs(time));
    (first..).take_while(move |seed| {
        seed - first < rounds || end.is_some_and(|end| Instant::now() < end)
    })
}

fn try_out(parse: &mut impl FnMut(&[u8]) -> bool, input: &[u8]) -> Result<bool, &'static str> {
    let mut taken = None;
    let heap = allocation_counter::measure(|| {
        taken = catch_unwind(AssertUnwindSafe(|| parse(input))).ok()
    });
    match taken {
        None => Err("panics"),
        Some(_) if heap.bytes_max > MOST_BYTES => Err("takes too much memory"),
        Some(taken) => Ok(taken),
    }
}

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

fn shown(input: &[u8]) -> String {
    match input.len() {
        ..2000 => format!("b\"{}\"", input.escape_ascii()),
        length => format!("({length} bytes)"),
    }
}
