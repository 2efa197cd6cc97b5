//! What the adapter asks of the platform.
#![allow(unsafe_code)]

use rustix::thread::{CapabilitySet, capabilities};

/// Whether the process can mount without `fusermount3`.
pub(crate) fn may_mount() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// fuser gives each worker a zeroed buffer of 16 MiB, of which little is ever touched. Once glibc
/// has seen one freed, it takes the next from the heap and clears every page, unless told not to.
pub(crate) fn keep_large_buffers_lazy() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}
