//! Feeds a parser with damaged inputs. It must not panic, hang or take much memory.
//!
//! Under `cargo test`, proptest makes a few seeded edits to sound inputs, and shrinks a failure.
//! `ci/fuzz` builds the same tests with coverage counters, and libFuzzer then makes the inputs. It
//! finds the tests by their names, which start with `fuzzed_`.

mod sys;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{env, fs, thread};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

/// The most that one input may cost of Rust's heap. Inputs have less than a hundredth of this.
const MOST_BYTES: u64 = 16 << 20;

/// Where `ci/fuzz` keeps each parser's inputs. Only its builds have this, and libFuzzer with it.
const CORPORA: Option<&str> = option_env!("PLYFS_FUZZ_CORPORA");

/// One run over one parser.
pub struct Fuzzer {
    name: &'static str,
    sound: Vec<Vec<u8>>,
    may_shift: bool,
    rounds: u32,
    /// For all rounds, which take seconds at most.
    patience: Duration,
}

impl Fuzzer {
    /// For a format in which bytes may be added and removed.
    pub fn text(name: &'static str, sound: &[impl AsRef<[u8]>]) -> Self {
        let sound = sound.iter().map(|input| input.as_ref().into()).collect();
        Self { name, sound, may_shift: true, rounds: 2000, patience: Duration::from_secs(300) }
    }

    /// For a format of blocks and offsets, in which bytes are only overwritten or cut off.
    pub fn blocks(name: &'static str, sound: &[impl AsRef<[u8]>]) -> Self {
        Self { may_shift: false, ..Self::text(name, sound) }
    }

    /// Sets the length of the seeded run, for a parser that is slow.
    pub fn rounds(self, rounds: u32) -> Self {
        Self { rounds, ..self }
    }

    /// `parse` says whether it took the input, and asserts what must then hold. It has to take
    /// every sound input and some damaged ones, and to refuse some.
    pub fn run(self, mut parse: impl FnMut(&[u8]) -> bool + Send + 'static) {
        let Self { name, patience, .. } = self;
        let mut parse = move |input: &[u8]| {
            // The counter does not survive a panic.
            let (mut taken, mut parse) =
                (Ok(false), || catch_unwind(AssertUnwindSafe(|| parse(input))));
            let heap = allocation_counter::measure(|| taken = parse());
            assert!(heap.bytes_max <= MOST_BYTES, "{name} takes too much memory");
            taken.unwrap_or_else(|panic| resume_unwind(panic))
        };
        for sound in &self.sound {
            assert!(parse(sound), "{name}: the sound input {} is refused", sound.escape_ascii());
        }
        // A constant, so that other builds need no libFuzzer to link.
        if const { CORPORA.is_some() } {
            return self.run_guided(&mut |input| _ = parse(input));
        }
        let (running, ended) = channel::<()>();
        let runner = thread::spawn(move || {
            let _running = running;
            self.run_seeded(parse);
        });
        assert_ne!(ended.recv_timeout(patience), Err(RecvTimeoutError::Timeout), "{name} hangs");
        runner.join().unwrap_or_else(|panic| resume_unwind(panic));
    }

    fn run_seeded(&self, parse: impl FnMut(&[u8]) -> bool) {
        let mut config = ProptestConfig::with_cases(self.rounds);
        config.failure_persistence = None;
        if config.rng_seed == RngSeed::Random {
            config.rng_seed = RngSeed::Fixed(0);
        }
        let (parse, taken) = (RefCell::new(parse), RefCell::new(0));
        let outcome = TestRunner::new(config).run(&self.damaged(), |input| {
            *taken.borrow_mut() += u32::from(parse.borrow_mut()(&input));
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{} fails: {failure}", self.name));
        assert!((1..self.rounds).contains(&taken.take()), "{} takes all inputs or none", self.name);
    }

    fn damaged(&self) -> impl Strategy<Value = Vec<u8>> {
        let marks = select(&b"\0\xff\x1b\n -.,:=\\\"/019"[..]);
        let patch = (prop_oneof![any::<u8>(), marks], select(&[1, 1, 1, 1, 2, 4, 8, 20][..]));
        let edits = vec((any::<Index>(), 0..4usize, patch), 1..4);
        let (cut, may_shift) = (prop::option::weighted(0.1, any::<Index>()), self.may_shift);
        (select(self.sound.clone()), edits, cut).prop_map(move |(mut input, edits, cut)| {
            // Many formats are mostly padding.
            let used = Vec::from_iter((0..input.len()).filter(|&at| input[at] != 0));
            for (near, n, (byte, times)) in edits {
                let at = input.len().min(near.get(&used) + if may_shift { 0 } else { n });
                let gone = at..input.len().min(at + if may_shift { n } else { times });
                input.splice(gone.clone(), vec![byte; if may_shift { times } else { gone.len() }]);
            }
            input.truncate(cut.map_or(usize::MAX, |at| at.index(input.len())));
            input
        })
    }

    /// An input that fails stays in the corpus, so the next run starts with it.
    fn run_guided(&self, parse: &mut dyn FnMut(&[u8])) {
        let corpora = Path::new(CORPORA.unwrap_or_default());
        let corpus = corpora.join(self.name.replace(|c: char| !c.is_alphanumeric(), "-"));
        fs::create_dir_all(&corpus).unwrap();
        for (nth, sound) in self.sound.iter().enumerate() {
            fs::write(corpus.join(format!("sound-{nth}")), sound).unwrap();
        }
        let (corpus, flags) = (corpus.display(), env::var("PLYFS_FUZZ_FLAGS").unwrap());
        let own = [self.name.into(), corpus.to_string(), format!("-artifact_prefix={corpus}/")];
        eprintln!("\nfuzzing {}", self.name);
        let arguments = own.into_iter().chain(flags.split(' ').map(String::from));
        assert!(sys::libfuzzer_passes(arguments, parse), "{} fails", self.name);
    }
}
