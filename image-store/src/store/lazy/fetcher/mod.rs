//! The one process of a store that fetches lazy layers, so that no byte is fetched twice.
//!
//! All that it knows is also on disk, so it can end or be killed at any time. `state` is what it
//! knows, `schedule` chooses the next request, `transfer` makes it, `finish` turns complete blobs
//! into ordinary layers, and `serve` answers orders.

mod finish;
mod schedule;
mod serve;
mod state;
mod transfer;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use plyfs_host::sys;
use rustix::fs::Mode;

use self::state::State;
use self::transfer::Registries;
use super::orders::{SOCKET, fetcher_command};
use crate::Store;
use crate::error::Context;
use crate::lock::{open_to_lock, try_lock};
use crate::store::LAZY;

/// How many requests can be under way at once.
const CONNECTIONS: usize = 12;
/// With nothing to do, it keeps its connections and tokens for this long.
const LINGER: Duration = Duration::from_secs(10);
const HOUSEKEEPING: Duration = Duration::from_millis(250);
const LONGEST_LOG: u64 = 1 << 20;

struct Fetcher {
    store: Store,
    state: Mutex<State>,
    /// There may be a request to make, or a blob to finish.
    work: Condvar,
    /// An order may have been carried out.
    progress: Condvar,
    registries: Registries,
}

impl Store {
    /// Starts the fetcher in the background, unless one runs. It takes orders once this returns.
    /// This is all that the process may do, which must not have opened anything.
    #[doc(hidden)]
    pub fn launch_fetcher(&self) -> io::Result<()> {
        sys::close_inherited_descriptors();
        rustix::process::umask(Mode::RWXG | Mode::RWXO);
        let folder = self.root.join(LAZY);
        let [lock, log, socket] = ["lock", "log", SOCKET].map(|name| folder.join(name));
        let lock = open_to_lock(&lock, File::options().create(true)).at(&lock)?;
        if !try_lock(&lock)? {
            return Ok(());
        }
        fs::remove_file(&socket).if_there().at(&socket)?;
        let open = File::open(&folder)?;
        let listener =
            UnixListener::bind(sys::short_path(&folder, &open).join(SOCKET)).at(&socket)?;
        let log = File::options().append(true).create(true).open(&log).at(&log)?;
        rustix::process::setsid()?;
        let mut fetcher = fetcher_command(self);
        fetcher.arg("--launched").stdin(OwnedFd::from(listener)).stdout(lock).stderr(log);
        fetcher.spawn().map(drop)
    }

    /// Is that fetcher, until it has nothing to do. Its socket, its lock and its log are stdin,
    /// stdout and stderr.
    #[doc(hidden)]
    pub fn run_fetcher(&self) -> io::Result<()> {
        // A server blocks these, and may have started it.
        sys::stop_signals().thread_unblock()?;
        if let Err(error) = sys::raise_descriptor_limit() {
            tracing::debug!("keeping the soft descriptor limit: {error}");
        }
        let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        listener.local_addr().about("only plyfs itself starts a fetcher")?;
        let fetcher = Arc::new(Fetcher {
            state: State::new(self)?.into(),
            store: self.clone(),
            work: Condvar::new(),
            progress: Condvar::new(),
            registries: Registries::default(),
        });
        report(fetcher.state.lock().look());
        for _ in 0..CONNECTIONS {
            fetcher.spawn(|fetcher| fetcher.make_requests())?;
        }
        fetcher.spawn(|fetcher| fetcher.finish_layers())?;
        fetcher.spawn(move |fetcher| fetcher.take_orders(&listener))?;
        fetcher.keep_house()
    }
}

impl Fetcher {
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Arc<Self>) + Send + 'static) -> io::Result<()> {
        let fetcher = self.clone();
        let work = move || {
            // Its claims would stay, and others wait for them. The next order starts a new fetcher.
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&fetcher))).is_err() {
                std::process::exit(1);
            }
        };
        thread::Builder::new().spawn(work).map(drop)
    }

    /// Saves the counters and keeps to the limit, until it is idle or the store is gone.
    fn keep_house(&self) -> io::Result<()> {
        let own = |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from);
        let (lock, log) = (own(&io::stdout())?, own(&io::stderr())?);
        let (mut saved, mut busy_at) = (self.state.lock().counters.clone(), Instant::now());
        loop {
            thread::sleep(HOUSEKEEPING);
            let mut state = self.state.lock();
            if lock.metadata()?.nlink() == 0 {
                return Ok(());
            }
            if log.metadata()?.len() > LONGEST_LOG {
                log.set_len(0)?;
            }
            report(state.follow_removals());
            if state.is_busy() {
                busy_at = Instant::now();
            }
            let is_idle = busy_at.elapsed() > LINGER;
            if state.counters != saved || is_idle {
                saved = state.counters.clone();
                report(self.store.save_counters(&saved).and(state.trim()));
            }
            if is_idle {
                // No other thread is to start anything.
                std::mem::forget(state);
                return fs::remove_file(self.store.root.join(LAZY).join(SOCKET));
            }
        }
    }
}

/// For work that nobody waits for.
fn report(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("{error}");
    }
}
