//! Copy-up: making the upper layer hold whatever is about to change.
//!
//! No step here changes what programs see, so a crash between any two leaves the same merged tree.

mod file;
mod hard_links;
mod kernel_index;
mod subtree;

pub(crate) use self::file::{Need, StagedCopy};
pub(crate) use self::hard_links::Links;
