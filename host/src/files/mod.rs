//! The host's files, reached through handles and never through a symlink.
//!
//! `linux` and `portable` each give a `Handle` with the same methods.
#![expect(missing_docs, reason = "those without are named after their system calls")]

mod contents;
mod descriptors;
mod durable;
#[cfg(any(test, feature = "portable", not(target_os = "linux")))]
mod escaped;
mod handle;
#[cfg(all(target_os = "linux", not(feature = "portable")))]
#[path = "linux/mod.rs"]
mod platform;
#[cfg(not(all(target_os = "linux", not(feature = "portable"))))]
#[path = "portable/mod.rs"]
mod platform;
mod removal;
mod xattr;

pub use contents::{Contents, Supply};
pub use descriptors::{Cached, Descriptors};
pub use durable::{replace_file, sync_folder};
pub use handle::{Access, At, ESCAPED, Identities, Identity, Offset, Rename, is_plain_name};
pub use platform::{Handle, NO_XATTR, PORTABLE};
pub use removal::remove_tree;
pub use xattr::Object;
