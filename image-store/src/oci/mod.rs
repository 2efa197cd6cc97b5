//! The documents that describe an image, read as other tools read them. Nothing here touches the store.

mod config;
mod digest;
pub(crate) mod go_json;
pub(crate) mod manifest;
mod platform;

pub(crate) use config::Config;
pub use config::Process;
pub(crate) use digest::{Digest, Hashing, Verified};
pub use platform::Platform;
