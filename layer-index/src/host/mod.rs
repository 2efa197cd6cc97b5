//! Access to the host's files through descriptors, shared with the engine. Not a stable interface.

mod contents;
mod descriptors;
mod handle;
mod sys;
mod xattr;

pub use contents::Contents;
pub use descriptors::{Cached, Descriptors};
pub use handle::{Access, Handle, is_plain_name};
pub use xattr::Object;
