//! The merged tree: from a name to its node, and from a node to its real files.
//!
//! A node that has a name is what a lookup of that name would find in the layers, also after the
//! lower ones have changed. `locking` gives the lock order.

mod client_ids;
mod freeze;
mod handles;
mod live;
mod locking;
mod lookup;
mod refresh;
mod whiteout_files;

pub(crate) use self::freeze::{Gate, Shut};
pub(crate) use self::handles::{Anchor, require_file};
pub(crate) use self::live::{Live, Watch};
pub(crate) use self::locking::{Dir, Locked};
pub use self::lookup::Found;
pub(crate) use self::lookup::{NAME_MAX, Slot, check_name};
pub(crate) use self::refresh::{Cause, News};
