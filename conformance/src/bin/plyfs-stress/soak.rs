//! Mixed work on several threads for a long time, with a watchdog and a watch on the server.
//!
//! Time is counted in the watchdog's ticks, so a pause of all the processes is not a hang.

use std::fs::{self, File};
use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};

use crate::mounted::Mounted;
use crate::{churn, data, growth, race};

const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_SECOND: u64 = 10;
const UNCHANGED_FILES: u64 = 64;
const IDLE: u64 = u64::MAX;

pub(crate) fn prepare(lower: &Path) -> std::io::Result<()> {
    fs::create_dir(lower.join("unchanged"))?;
    (0..UNCHANGED_FILES)
        .try_for_each(|seed| data::prepare(&lower.join(format!("unchanged/{seed}")), seed))
}

/// One thread's work.
struct Job<'a> {
    name: &'static str,
    /// How many steps to spread over the soak. Without it, they follow each other until the end.
    steps: Option<u64>,
    step: &'a (dyn Fn(u64) -> Result<()> + Sync),
    /// The tick at which the present step began.
    since: AtomicU64,
}

struct Soak {
    server: Option<Pid>,
    length: u64,
    now: AtomicU64,
    failed: AtomicBool,
}

/// Lower files can be copied up only once, so the `rounds` that were prepared are spread out.
pub(crate) fn run(folder: &Path, rounds: u64, seconds: u64, patience: u64) -> Result<()> {
    let server = growth::status(folder, "pid")?;
    let lower = race::snapshot(&Mounted, &File::open(folder.join("races/untouched"))?);
    // Steps share the lock, so that a sample sees the server at rest.
    let samples = RwLock::new(Vec::new());
    let races = |round| {
        let (_working, path) = (samples.read(), folder.join(format!("races/{round}")));
        race::run(&Mounted, &File::open(&path)?, &lower, round);
        Ok(fs::remove_dir_all(path)?)
    };
    let copy_ups = |round| {
        let (_working, path) = (samples.read(), folder.join(format!("data/{round}")));
        data::run(&path, round, true)?;
        Ok(fs::remove_file(path)?)
    };
    let reads = |step| {
        let (_working, seed) = (samples.read(), step % UNCHANGED_FILES);
        data::verify(&folder.join(format!("unchanged/{seed}")), seed)
    };
    let seeds = AtomicU64::new(0);
    let changes = |_| {
        let _working = samples.read();
        churn::run(folder, seeds.fetch_add(1, Relaxed))
    };
    let sample = |_| {
        let mut samples = samples.write().expect("a panic ends the soak");
        let sample = growth::sample(folder, server)?;
        println!("{}", sample.map(|value| format!("{value:>12}")).concat());
        samples.push(sample);
        Ok(())
    };
    let job = |name, steps, step| Job { name, steps, step, since: IDLE.into() };
    let jobs = [
        job("races", Some(rounds), &races),
        job("copy-ups", Some(rounds), &copy_ups),
        job("reads", None, &reads),
        job("changes", None, &changes),
        job("changes", None, &changes),
        job("samples", Some(seconds.clamp(6, 30)), &sample),
    ];
    println!("{}", growth::MEASURES.map(|(name, _)| format!("{name:>12}")).concat());
    let (server, length) = (Pid::from_raw(server.try_into()?), seconds * TICKS_PER_SECOND);
    Soak { server, length, now: 0.into(), failed: false.into() }.watch(&jobs, patience);
    growth::judge(&samples.read().expect("a panic ends the soak"))
}

impl Soak {
    fn watch(&self, jobs: &[Job<'_>], patience: u64) {
        thread::scope(|scope| {
            let threads: Vec<_> = jobs.iter().map(|job| scope.spawn(|| self.work(job))).collect();
            while !threads.iter().all(|thread| thread.is_finished()) {
                sleep(TICK);
                let now = self.now.fetch_add(1, Relaxed);
                for (job, thread) in jobs.iter().zip(&threads) {
                    let waited = now.saturating_sub(job.since.load(Relaxed));
                    if waited > 0 && thread.is_finished() {
                        self.fail(format_args!("{} panicked", job.name));
                    } else if waited > patience * TICKS_PER_SECOND {
                        self.fail(format_args!("{} hung for {patience} seconds", job.name));
                    }
                }
            }
        })
    }

    fn work(&self, job: &Job<'_>) {
        let mut step = 0;
        while job.steps.map_or(self.now.load(Relaxed) < self.length, |steps| step < steps) {
            let due = job.steps.map_or(0, |steps| self.length * (step + 1) / (steps + 1));
            while self.now.load(Relaxed) < due {
                sleep(TICK);
            }
            job.since.store(self.now.load(Relaxed), Relaxed);
            if let Err(error) = (job.step)(step) {
                return self.fail(format_args!("{}, step {step}: {error:#}", job.name));
            }
            job.since.store(IDLE, Relaxed);
            step += 1;
        }
        eprintln!("{}: {step} steps", job.name);
    }

    /// Ends the server too, since a process cannot end while a request of its is unanswered.
    fn fail(&self, reason: std::fmt::Arguments<'_>) {
        if self.failed.swap(true, Relaxed) {
            return;
        }
        eprintln!("Error: {reason}");
        if let Some(Err(error)) = self.server.map(|server| kill_process(server, Signal::KILL)) {
            eprintln!("cannot end the server: {error}");
        }
        std::process::exit(1);
    }
}
