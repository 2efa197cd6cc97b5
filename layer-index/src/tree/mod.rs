//! What is kept of the merged tree. An entry keeps its ancestors alive, and a listing never changes.

mod entry;
mod listing;
mod version;

pub use entry::Entry;
pub(crate) use entry::{Data, Dir, Form, Located};
pub(crate) use listing::{Listing, Unsorted};
pub use version::Version;
