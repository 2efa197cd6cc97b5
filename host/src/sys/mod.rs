//! Calls on processes, signals, sockets and filesystems that Rust cannot check, or that differ
//! between platforms. `linux` and `macos` give the same functions, but for those that macOS lacks.
#![expect(unsafe_code)]

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod platform;
mod process;
mod signals;

pub use platform::*;
pub use process::*;
pub use signals::*;
