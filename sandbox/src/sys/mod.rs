//! The calls that only a sandbox makes, beside the general ones.

#[cfg(target_os = "linux")]
#[expect(unsafe_code)]
mod linux;
#[cfg(target_os = "linux")]
#[expect(unsafe_code)]
pub(crate) mod seccomp;

#[cfg(target_os = "linux")]
pub(crate) use linux::*;
pub(crate) use plyfs_host::sys::*;
