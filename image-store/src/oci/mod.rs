//! The documents that describe an image, read as other tools read them. Nothing here touches the store.

mod config;
mod digest;
pub(crate) mod go_json;
mod instruction;
pub(crate) mod manifest;
mod platform;
mod words;

pub(crate) use config::Config;
pub use config::Process;
pub(crate) use digest::{Digest, Hashing, Verified};
pub use instruction::Instruction;
pub use platform::Platform;
