//! A pool of threads for the layers of an image.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::{io, thread};

use parking_lot::{Condvar, Mutex};

/// One item's place among the others.
pub(crate) struct Turn<'a> {
    number: usize,
    ended: &'a Mutex<Vec<bool>>,
    changed: &'a Condvar,
}

impl Turn<'_> {
    /// Returns once the work on all earlier items has ended. Items are begun in order, so it does.
    pub(crate) fn wait(&self) {
        self.changed
            .wait_while(&mut self.ended.lock(), |ended| ended[..self.number].contains(&false));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.ended.lock()[self.number] = true;
        self.changed.notify_all();
    }
}

/// Runs `work` on each item, several at a time. The first error sets the flag that `work` gets.
pub(crate) fn in_parallel<T: Sync, R: Send + Sync>(
    items: &[T],
    work: impl Fn(&T, &AtomicBool, &Turn<'_>) -> io::Result<R> + Sync,
) -> io::Result<Vec<R>> {
    // More than the cores of a small machine, because they wait for disks and networks.
    let threads = thread::available_parallelism().map_or(1, usize::from).clamp(4, 8);
    let (next, stop, failure) = (AtomicUsize::new(0), AtomicBool::new(false), OnceLock::new());
    let results: Vec<_> = items.iter().map(|_| OnceLock::new()).collect();
    let (ended, changed) = (&Mutex::new(vec![false; items.len()]), &Condvar::new());
    let worker = || {
        while !stop.load(Relaxed) {
            let number = next.fetch_add(1, Relaxed);
            match items.get(number).map(|item| work(item, &stop, &Turn { number, ended, changed }))
            {
                None => return,
                Some(Ok(result)) => drop(results[number].set(result)),
                Some(Err(error)) => {
                    failure.get_or_init(|| error);
                    stop.store(true, Relaxed);
                }
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            // With fewer threads it only takes longer.
            drop(thread::Builder::new().spawn_scoped(scope, worker));
        }
        worker();
    });
    match failure.into_inner() {
        Some(error) => Err(error),
        None => Ok(results.into_iter().filter_map(OnceLock::into_inner).collect()),
    }
}
