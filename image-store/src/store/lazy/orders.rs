//! Asking the store's fetcher for something, and starting it if none runs.
//!
//! A connection carries one order and its replies, each a line of JSON. Closing it takes the order back.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use plyfs_host::{sys, terminal};
use serde::{Deserialize, Serialize};

use super::plan::Origin;
use crate::Store;
use crate::error::Context;
use crate::oci::Digest;
use crate::store::LAZY;

pub(super) const SOCKET: &str = "socket-1";
/// How soon either side notices that the other has gone.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// How long an order waits.
pub(super) static PATIENCE: LazyLock<Duration> = LazyLock::new(|| {
    const USUAL: Duration = Duration::from_secs(60);
    const LONGEST: Duration = Duration::from_secs(86_400);
    let Some(text) = env::var("PLYFS_LAZY_TIMEOUT").ok().filter(|it| !it.is_empty()) else {
        return USUAL;
    };
    let given =
        text.trim().parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(&text));
    given.ok().filter(|given| !given.is_zero()).map(|given| given.min(LONGEST)).unwrap_or_else(
        || {
            tracing::warn!("PLYFS_LAZY_TIMEOUT must be a time such as 30s or 5m; using {USUAL:?}");
            USUAL
        },
    )
});

static IS_PLYFS: AtomicBool = AtomicBool::new(false);

/// Says that this program is the `plyfs` command, so that a lazy image need not find that on the `PATH`.
pub fn fetch_with_this_program() {
    IS_PLYFS.store(true, Relaxed);
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// A pull is under way, whose first read should not wait for a connection and a token.
    Connect(Origin),
    /// The plans or the limit have changed. With what the sender has fetched itself.
    Look {
        bytes: u64,
        requests: u64,
    },
    /// Put this range of the layer `key` into its partial blob. `is_bad` if what is there failed its check.
    Bytes {
        manifest: Digest,
        key: Digest,
        range: Range<u64>,
        is_bad: bool,
    },
    Finish {
        manifest: Digest,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// `progress` changes as long as the work goes on.
    Waiting {
        progress: u64,
        trouble: Option<String>,
    },
    Done,
    Failed(String),
}

impl Order {
    fn line(&self) -> io::Result<Vec<u8>> {
        Ok([serde_json::to_vec(self)?, b"\n".into()].concat())
    }
}

/// Does not wait for the order, which may get lost.
pub(super) fn post(store: &Store, order: &Order) -> io::Result<()> {
    connect(store)?.map_or(Ok(()), |mut fetcher| fetcher.write_all(&order.line()?))
}

/// Returns once the order is carried out.
pub(super) fn send(store: &Store, order: &Order) -> io::Result<()> {
    Ok(send_until(store, order, Instant::now() + *PATIENCE)?)
}

/// Also gives up, with `EINTR`, if this thread works for a program that has been killed.
pub(super) fn send_until(
    store: &Store,
    order: &Order,
    mut deadline: Instant,
) -> plyfs_host::Result<()> {
    let order = order.line()?;
    let (mut connection, mut line) = (None, Vec::new());
    let (mut last_progress, mut last_trouble) = (0, None);
    while Instant::now() < deadline {
        plyfs_overlay::unless_abandoned()?;
        let Some(replies) = &mut connection else {
            line.clear();
            connection =
                connect(store)?.filter(|mut it| it.write_all(&order).is_ok()).map(BufReader::new);
            if connection.is_none() {
                // One that is about to end still has the lock.
                thread::sleep(TICK / 10);
            }
            continue;
        };
        match replies.read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(_) if line.ends_with(b"\n") => {
                match serde_json::from_slice(&std::mem::take(&mut line)).map_err(io::Error::from)? {
                    Reply::Done => return Ok(()),
                    Reply::Failed(cause) => return Err(io::Error::other(cause).into()),
                    Reply::Waiting { progress, trouble } => {
                        if std::mem::replace(&mut last_progress, progress) != progress {
                            deadline = Instant::now() + *PATIENCE;
                        }
                        last_trouble = trouble.or(last_trouble);
                    }
                }
            }
            // It has ended or was killed, and the next one takes over.
            _ => connection = None,
        }
    }
    let trouble =
        last_trouble.unwrap_or("the registry is too slow; raise PLYFS_LAZY_TIMEOUT".into());
    Err(io::Error::other(format!("gave up after {:?}: {trouble}", *PATIENCE)).into())
}

/// Starts the fetcher if none runs.
pub(super) fn connect(store: &Store) -> io::Result<Option<UnixStream>> {
    let folder = store.root.join(LAZY);
    let open = File::open(&folder).at(&folder)?;
    let connect = || match UnixStream::connect(sys::short_path(&folder, &open).join(SOCKET)) {
        Ok(stream) => stream.set_read_timeout(Some(TICK)).map(|()| Some(stream)),
        Err(error) => {
            use ErrorKind::{ConnectionRefused, ConnectionReset, Interrupted, NotFound};
            match error.kind() {
                ConnectionRefused | ConnectionReset | Interrupted | NotFound => Ok(None),
                _ => Err(error).at(&folder.join(SOCKET)),
            }
        }
    };
    if let Some(stream) = connect()? {
        return Ok(Some(stream));
    }
    let launch = fetcher_command(store).stdin(Stdio::null()).stdout(Stdio::null()).output();
    match launch.about("cannot start `plyfs image fetcher`")? {
        // One that a signal ended is tried again.
        launch if launch.status.code().is_none_or(|code| code == 0) => connect(),
        launch => Err(io::Error::other(String::from_utf8_lossy(launch.stderr.trim_ascii()))),
    }
}

pub(super) fn fetcher_command(store: &Store) -> Command {
    // An upgrade may have replaced the file that this process runs.
    let own = IS_PLYFS.load(Relaxed).then(env::current_exe).and_then(Result::ok);
    let mut command =
        Command::new(own.filter(|own| own.exists()).unwrap_or(PathBuf::from("plyfs")));
    command.args(["image", "fetcher", "--store"]).arg(&store.root).current_dir("/");
    command
}

impl Store {
    pub(super) fn wait_for_rest(&self, manifest: Digest) -> io::Result<()> {
        terminal::note(format_args!("waiting for the rest of a lazily pulled image"));
        send(self, &Order::Finish { manifest })
    }
}
