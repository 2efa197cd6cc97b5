//! The guest memory of one request. The guest may change it at any time, so whatever is checked is
//! first copied out, once.

use std::ops::Deref;

use virtio_queue::DescriptorChain;
use vm_memory::{ByteValued, GuestMemory, GuestMemoryMmap, VolatileSlice};

/// Linux needs 260 at most, for the largest read or write.
const MOST_PARTS: usize = 1024;

/// Scattered bytes, as one run.
#[derive(Clone, Default)]
pub(crate) struct Buffers<'a>(pub(crate) Vec<VolatileSlice<'a>>);

impl Buffers<'_> {
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(VolatileSlice::len).sum()
    }

    /// As much of `length` bytes from `start` on as there is.
    pub(crate) fn range(&self, mut start: usize, mut length: usize) -> Self {
        let parts = self.0.iter().filter_map(|part| {
            let skipped = start.min(part.len());
            let taken = length.min(part.len() - skipped);
            (start, length) = (start - skipped, length - taken);
            part.subslice(skipped, taken).ok().filter(|_| taken > 0)
        });
        Self(parts.collect())
    }

    /// Returns how many bytes there were.
    pub(crate) fn copy_to(&self, bytes: &mut [u8]) -> usize {
        self.0.iter().fold(0, |done, part| done + part.copy_to(&mut bytes[done..]))
    }

    /// Copies as many bytes as fit.
    pub(crate) fn copy_from(&self, mut bytes: &[u8]) {
        for part in &self.0 {
            let (now, later) = bytes.split_at(part.len().min(bytes.len()));
            part.copy_from(now);
            bytes = later;
        }
    }

    pub(crate) fn first<T: ByteValued + Default>(&self) -> Option<T> {
        let mut value = T::default();
        (self.copy_to(value.as_mut_slice()) == size_of::<T>()).then_some(value)
    }
}

/// A request, and the room for its reply.
#[derive(Default)]
pub(crate) struct Exchange<'a> {
    pub(crate) request: Buffers<'a>,
    pub(crate) reply: Buffers<'a>,
    /// The chain loops, breaks off, is out of order or leaves guest memory. These are the parts
    /// before that.
    pub(crate) broken: bool,
}

impl<'a> Exchange<'a> {
    pub(crate) fn of_chain<M>(memory: &'a GuestMemoryMmap, chain: DescriptorChain<M>) -> Self
    where
        M: Deref<Target: GuestMemory>,
    {
        let mut exchange = Self { broken: true, ..Self::default() };
        for descriptor in chain.take(MOST_PARTS) {
            let side = match descriptor.is_write_only() {
                true => &mut exchange.reply,
                false if exchange.reply.0.is_empty() => &mut exchange.request,
                false => return exchange,
            };
            for part in memory.get_slices(descriptor.addr(), descriptor.len() as usize) {
                let Ok(part) = part else { return exchange };
                side.0.push(part);
            }
            exchange.broken = descriptor.has_next();
        }
        exchange
    }
}
