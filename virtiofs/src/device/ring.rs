//! A virtqueue that stops only once its requests are answered.
//!
//! The VMM stops a queue to pause or reboot the guest. A reply after that would be lost, or land in
//! memory that the next boot uses for something else.

use std::fs::File;
use std::io;
use std::sync::{Arc, RwLockReadGuard, RwLockWriteGuard};

use parking_lot::{Condvar, Mutex};
use vhost_user_backend::{VringRwLock, VringState, VringStateGuard, VringStateMutGuard, VringT};
use virtio_queue::{DescriptorChain, Error, QueueT};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

pub(super) type Memory = GuestMemoryAtomic<GuestMemoryMmap>;

#[derive(Clone)]
pub(super) struct Ring {
    inner: VringRwLock,
    unanswered: Arc<(Mutex<usize>, Condvar)>,
}

/// A request that the guest is waiting for.
pub(super) struct Taken {
    pub(super) chain: DescriptorChain<Arc<GuestMemoryMmap>>,
    ring: Ring,
}

impl Ring {
    pub(super) fn take(&self, memory: Arc<GuestMemoryMmap>) -> Option<Taken> {
        let mut state = self.inner.get_mut();
        let chain = state.get_queue_mut().pop_descriptor_chain(memory)?;
        *self.unanswered.0.lock() += 1;
        Some(Taken { chain, ring: self.clone() })
    }
}

impl Taken {
    pub(super) fn give_back(self, length: u32) -> io::Result<()> {
        let mut state = self.ring.inner.get_mut();
        state.add_used(self.chain.head_index(), length).map_err(io::Error::other)?;
        match state.needs_notification() {
            Ok(false) => Ok(()),
            _ => state.signal_used_queue(),
        }
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        *self.ring.unanswered.0.lock() -= 1;
        self.ring.unanswered.1.notify_all();
    }
}

impl<'a> VringStateGuard<'a, Memory> for Ring {
    type G = RwLockReadGuard<'a, VringState>;
}

impl<'a> VringStateMutGuard<'a, Memory> for Ring {
    type G = RwLockWriteGuard<'a, VringState>;
}

macro_rules! unchanged {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self $(, $argument: $type)*) $(-> $result)? {
            self.inner.$name($($argument),*)
        })*
    };
}

impl VringT<Memory> for Ring {
    fn new(memory: Memory, largest: u16) -> Result<Self, Error> {
        Ok(Self { inner: VringRwLock::new(memory, largest)?, unanswered: Arc::default() })
    }

    fn set_queue_ready(&self, ready: bool) {
        self.inner.set_queue_ready(ready);
        let (count, changed) = &*self.unanswered;
        changed.wait_while(&mut count.lock(), |count| !ready && *count > 0);
    }

    // A stopped queue's memory is no longer the device's to write.
    fn enable_notification(&self) -> Result<bool, Error> {
        let mut state = self.inner.get_mut();
        if state.get_queue().ready() { state.enable_notification() } else { Ok(false) }
    }

    fn disable_notification(&self) -> Result<(), Error> {
        let mut state = self.inner.get_mut();
        if state.get_queue().ready() { state.disable_notification() } else { Ok(()) }
    }

    unchanged! {
        get_ref() -> <Self as VringStateGuard<'_, Memory>>::G;
        get_mut() -> <Self as VringStateMutGuard<'_, Memory>>::G;
        add_used(head: u16, length: u32) -> Result<(), Error>;
        signal_used_queue() -> io::Result<()>;
        needs_notification() -> Result<bool, Error>;
        set_enabled(enabled: bool);
        set_queue_info(table: u64, available: u64, used: u64) -> Result<(), Error>;
        queue_next_avail() -> u16;
        set_queue_next_avail(index: u16);
        set_queue_next_used(index: u16);
        queue_used_idx() -> Result<u16, Error>;
        set_queue_size(size: u16);
        set_queue_event_idx(enabled: bool);
        set_kick(file: Option<File>);
        read_kick() -> io::Result<bool>;
        set_call(file: Option<File>);
        set_err(file: Option<File>);
    }
}
