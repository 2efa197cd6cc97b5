//! What the allocator must be told.
#![allow(unsafe_code)]

/// Returns the heap's free pages to the system. Other allocators than glibc's do so by themselves.
pub fn give_memory_back() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: neither call touches memory that is in use.
    unsafe {
        // Only `free` shortens a worker's heap, and not for what it puts in a fast bin.
        libc::mallopt(libc::M_MXFAST, 0);
        libc::malloc_trim(0);
    }
}
