//! A budget of open descriptors. Whoever caches one can reopen it, so any may be closed at any time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

use super::Handle;

/// Room for one descriptor. It passes from holder to holder, so a closed one costs no memory.
#[derive(Default)]
struct Slot {
    handle: Option<Arc<Handle>>,
    /// Where the hand stood when the present holder came, which tells it from those before.
    ticket: u64,
    used_again: bool,
}

struct Clock {
    slots: Box<[Mutex<Slot>]>,
    /// Counts every step, so that no ticket comes twice. An empty slot has the ticket 0.
    hand: AtomicU64,
}

impl Clock {
    fn slot(&self, ticket: u64) -> MutexGuard<'_, Slot> {
        self.slots[(ticket % self.slots.len() as u64) as usize].lock()
    }
}

/// Closes the descriptors that were used least lately (the clock algorithm).
pub struct Descriptors(Arc<Clock>);

impl Descriptors {
    pub fn new(capacity: usize) -> Self {
        let slots = (0..capacity.max(1)).map(|_| Mutex::default()).collect();
        Self(Arc::new(Clock { slots, hand: AtomicU64::new(1) }))
    }

    pub fn capacity(&self) -> usize {
        self.0.slots.len()
    }

    /// How many cached descriptors are open.
    pub fn open(&self) -> usize {
        self.0.slots.iter().filter(|slot| slot.lock().handle.is_some()).count()
    }
}

/// One descriptor within the budget. Dropping this closes it.
#[derive(Default)]
pub struct Cached {
    clock: Option<Arc<Clock>>,
    ticket: u64,
}

impl Cached {
    pub fn new(descriptors: &Descriptors, handle: Arc<Handle>) -> Self {
        let (clock, mut second_chances) = (&descriptors.0, descriptors.capacity());
        loop {
            let ticket = clock.hand.fetch_add(1, Relaxed);
            let mut slot = clock.slot(ticket);
            if second_chances > 0 && std::mem::take(&mut slot.used_again) {
                second_chances -= 1;
                continue;
            }
            let ours = Slot { handle: Some(handle), ticket, used_again: false };
            let _closed_after_unlocking = std::mem::replace(&mut *slot, ours);
            drop(slot);
            return Self { clock: Some(clock.clone()), ticket };
        }
    }

    pub fn get(&self) -> Option<Arc<Handle>> {
        let mut slot = self.slot()?;
        slot.used_again = true;
        slot.handle.clone()
    }

    fn slot(&self) -> Option<MutexGuard<'_, Slot>> {
        Some(self.clock.as_ref()?.slot(self.ticket)).filter(|slot| slot.ticket == self.ticket)
    }
}

impl Drop for Cached {
    fn drop(&mut self) {
        let _closed_after_unlocking = self.slot().map(|mut slot| std::mem::take(&mut *slot));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(descriptors: &Descriptors) -> Cached {
        let handle = Handle::open_root("/".as_ref()).unwrap();
        Cached::new(descriptors, Arc::new(handle))
    }

    #[test]
    fn stays_within_the_budget_and_spares_what_is_in_use() {
        let descriptors = Descriptors::new(4);
        let busy = cache(&descriptors);
        let mut others = Vec::new();
        for _ in 0..50 {
            assert!(busy.get().is_some());
            others.push(cache(&descriptors));
        }
        let open = others.iter().filter(|cached| cached.get().is_some());
        assert_eq!(open.count(), 3);
        // Their slots have passed on, and must stay open for their new holders.
        others.retain(|cached| cached.get().is_some());
        assert_eq!(descriptors.open(), 4);
        drop(others);
        assert_eq!(descriptors.open(), 1);
    }
}
