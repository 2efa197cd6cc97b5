//! An [`Adapter`] as a vhost-user-fs device, for a VMM in another process.

mod backend;
mod confine;
mod ring;
mod tag;

use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use vhost::vhost_user::{Error as Protocol, Listener};
use vhost_user_backend::{Error, VhostUserDaemon};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use crate::Adapter;
use backend::Backend;
pub use confine::{restrict_files, restrict_system_calls};
pub use plyfs_host::Socket;
pub use tag::Tag;

/// How the device presents itself and works.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The name to mount, for a VMM that asks the device. QEMU has a `tag=` of its own.
    pub tag: Option<Tag>,
    /// How many threads serve the requests that may take long. With 0, a queue's own thread does.
    pub threads: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { tag: None, threads: 8 }
    }
}

/// Serves the first VMM that connects to `listener`, until it disconnects.
pub fn serve(adapter: Arc<Adapter>, listener: UnixListener, settings: &Settings) -> io::Result<()> {
    let failed = |error: Error| io::Error::other(error.to_string());
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let (backend, workers) = Backend::start(adapter, memory.clone(), settings)?;
    let mut daemon =
        VhostUserDaemon::new("vhost-user".into(), Arc::new(backend), memory).map_err(failed)?;
    daemon.start(&mut Listener::from(listener)).map_err(failed)?;
    let outcome = daemon.wait();
    // That stops the queues, and the workers end once they have finished what they took.
    drop(daemon);
    for worker in workers {
        worker.join().map_err(|_| io::Error::other("a worker panicked"))?;
    }
    match outcome {
        Err(Error::HandleRequest(Protocol::Disconnected | Protocol::PartialMessage)) => Ok(()),
        other => other.map_err(failed),
    }
}
