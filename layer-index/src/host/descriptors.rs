//! A budget of open descriptors. Whoever caches one can reopen it, so any may be closed at any time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Handle;

struct Slot {
    handle: Mutex<Option<Arc<Handle>>>,
    used_again: AtomicBool,
}

/// Closes the descriptors that were used least lately (the clock algorithm).
pub struct Descriptors {
    capacity: usize,
    clock: Mutex<Clock>,
}

#[derive(Default)]
struct Clock {
    slots: Vec<Weak<Slot>>,
    hand: usize,
}

impl Descriptors {
    pub fn new(capacity: usize) -> Self {
        Self { capacity: capacity.max(1), clock: Mutex::default() }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many cached descriptors are open.
    pub fn open(&self) -> usize {
        let clock = self.clock.lock();
        let slots = clock.slots.iter();
        slots.filter(|slot| slot.strong_count() > 0).count()
    }

    /// Returns the slot whose place `slot` took.
    fn admit(&self, slot: &Arc<Slot>) -> Option<Arc<Slot>> {
        let mut clock = self.clock.lock();
        if clock.slots.len() < self.capacity {
            clock.slots.push(Arc::downgrade(slot));
            return None;
        }
        let mut second_chances = self.capacity;
        loop {
            let hand = (clock.hand + 1) % self.capacity;
            clock.hand = hand;
            let holder = clock.slots[hand].upgrade();
            let in_use = |holder: &Arc<Slot>| holder.used_again.swap(false, Relaxed);
            if second_chances > 0 && holder.as_ref().is_some_and(in_use) {
                second_chances -= 1;
                continue;
            }
            clock.slots[hand] = Arc::downgrade(slot);
            return holder;
        }
    }
}

/// One descriptor within the budget. Dropping this closes it.
#[derive(Default)]
pub struct Cached(Option<Arc<Slot>>);

impl Cached {
    pub fn new(descriptors: &Descriptors, handle: Arc<Handle>) -> Self {
        let slot =
            Arc::new(Slot { handle: Mutex::new(Some(handle)), used_again: AtomicBool::new(false) });
        if let Some(evicted) = descriptors.admit(&slot) {
            let handle = evicted.handle.lock().take();
            drop(handle);
        }
        Self(Some(slot))
    }

    pub fn get(&self) -> Option<Arc<Handle>> {
        let slot = self.0.as_ref()?;
        slot.used_again.store(true, Relaxed);
        slot.handle.lock().clone()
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
        drop(others);
        assert_eq!(descriptors.open(), 1);
    }
}
