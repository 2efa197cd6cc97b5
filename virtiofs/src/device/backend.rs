//! From a kick to the adapter and back. No state of a queue ends or stalls the other queues.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use vhost::vhost_user::message::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackend, VringT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vm_memory::{Bytes, GuestAddressSpace};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{
    EventConsumer, EventFlag, EventNotifier, new_event_consumer_and_notifier,
};

use super::ring::{Memory, Ring, Taken};
use super::{Settings, Tag};
use crate::Adapter;
use crate::adapter::abi::InHeader;
use crate::adapter::is_quick;

/// The high-priority queue and up to 63 request queues.
const QUEUES: usize = 64;
const QUEUE_THREADS: usize = 4;
const LARGEST_QUEUE: usize = 32_768;
/// A guest can offer the same descriptors again and again, so the ring's size bounds nothing.
const MOST_WAITING: usize = 1024;

pub(super) struct Backend {
    adapter: Arc<Adapter>,
    memory: Memory,
    /// `virtio_fs_config`, if there is a tag.
    config: Option<Vec<u8>>,
    pool: Option<SyncSender<Taken>>,
}

impl Backend {
    /// The workers end when the backend is dropped.
    pub(super) fn start(
        adapter: Arc<Adapter>,
        memory: Memory,
        settings: &Settings,
    ) -> io::Result<(Self, Vec<JoinHandle<()>>)> {
        let config = settings.tag.as_ref().map(Tag::config_space);
        let (pool, waiting) = sync_channel(MOST_WAITING);
        let waiting = Arc::new(Mutex::new(waiting));
        let workers = (0..settings.threads).map(|_| {
            let (adapter, waiting) = (adapter.clone(), waiting.clone());
            let next = move || waiting.lock().recv().ok();
            let work = move || std::iter::from_fn(next).for_each(|taken| answer(&adapter, taken));
            thread::Builder::new().name("worker".into()).spawn(work)
        });
        let workers = workers.collect::<io::Result<Vec<_>>>()?;
        let pool = (!workers.is_empty()).then_some(pool);
        Ok((Self { adapter, memory, config, pool }, workers))
    }

    fn drain(&self, ring: &Ring) -> Result<(), virtio_queue::Error> {
        let mut promised = false;
        loop {
            ring.disable_notification()?;
            let mut took = false;
            while let Some(taken) = ring.take(self.memory.memory().into_inner()) {
                took = true;
                match self.pool.as_ref().filter(|_| may_take_long(&taken)) {
                    Some(pool) => pool.send(taken).unwrap_or_else(|e| answer(&self.adapter, e.0)),
                    None => answer(&self.adapter, taken),
                }
            }
            // A ring with an impossible index promises more for ever.
            let lied = promised && !took;
            promised = ring.enable_notification()?;
            if !promised || lied {
                return Ok(());
            }
        }
    }
}

/// Only a guess: the guest can still change the request.
fn may_take_long(taken: &Taken) -> bool {
    let first = taken.chain.clone().next();
    let header = first.and_then(|first| taken.chain.memory().read_obj(first.addr()).ok());
    !header.is_some_and(|header: InHeader| is_quick(header.opcode))
}

fn answer(adapter: &Adapter, taken: Taken) {
    let length = adapter.handle_chain(taken.chain.memory(), taken.chain.clone());
    if let Err(error) = taken.give_back(length) {
        adapter.warn(format_args!("cannot return a request to the guest: {error}"));
    }
}

impl VhostUserBackend for Backend {
    type Bitmap = ();
    type Vring = Ring;

    fn num_queues(&self) -> usize {
        QUEUES
    }

    fn max_queue_size(&self) -> usize {
        LARGEST_QUEUE
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_F_VERSION_1
            | 1 << VIRTIO_RING_F_INDIRECT_DESC
            | 1 << VIRTIO_RING_F_EVENT_IDX
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        let mut features = VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS;
        features.set(VhostUserProtocolFeatures::CONFIG, self.config.is_some());
        features
    }

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        let config = self.config.iter().flatten().copied().skip(offset as usize);
        config.chain(std::iter::repeat(0)).take(size as usize).collect()
    }

    /// Each queue knows by itself.
    fn set_event_idx(&self, _: bool) {}

    /// The daemon replaces the contents of the memory that it shares with this backend.
    fn update_memory(&self, _: Memory) -> io::Result<()> {
        Ok(())
    }

    fn queues_per_thread(&self) -> Vec<u64> {
        let queues_of = |thread| (thread..QUEUES).step_by(QUEUE_THREADS).map(|n| 1u64 << n).sum();
        (0..QUEUE_THREADS).map(queues_of).collect()
    }

    fn exit_event(&self, _: usize) -> Option<(EventConsumer, EventNotifier)> {
        new_event_consumer_and_notifier(EventFlag::NONBLOCK).ok()
    }

    fn handle_event(&self, queue: u16, _: EventSet, rings: &[Ring], _: usize) -> io::Result<()> {
        // An error from here would end the thread.
        if let Some(Err(error)) = rings.get(usize::from(queue)).map(|ring| self.drain(ring)) {
            self.adapter.warn(format_args!("a queue is broken: {error}"));
        }
        Ok(())
    }
}
