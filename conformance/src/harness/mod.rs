//! Runs a script on a target: namespaces, layers, mounts and the time limit.

pub(crate) mod agent;
mod folding;
mod guest;
mod handover;
mod layers;
mod mounter;
pub(crate) mod nfs;
pub(crate) mod sandbox;
mod stage;
mod worker;

use std::sync::Mutex;

use anyhow::{Result, anyhow};

pub(crate) use self::mounter::{Mounter, Profile, Target};
pub(crate) use self::worker::{Runner, Scratch};

/// Calls `work` on every item from `jobs` threads, and returns the results in order.
pub(crate) fn in_parallel<T: Send, R: Send>(
    scratch: &Scratch,
    jobs: usize,
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut Runner, T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let queue = Mutex::new(items.enumerate());
    let drain_queue = || -> Result<Vec<(usize, R)>> {
        let (mut runner, mut results) = (Runner::new(scratch), Vec::new());
        let next = || queue.lock().ok()?.next();
        while let Some((index, item)) = next() {
            results.push((index, work(&mut runner, item)?));
        }
        Ok(results)
    };
    let mut results = Vec::new();
    std::thread::scope(|scope| -> Result<()> {
        let threads: Vec<_> = (0..jobs.max(1)).map(|_| scope.spawn(drain_queue)).collect();
        for thread in threads {
            results.extend(thread.join().map_err(|_| anyhow!("a job panicked"))??);
        }
        Ok(())
    })?;
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}
