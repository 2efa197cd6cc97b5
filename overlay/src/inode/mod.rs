//! The files that are in use: their nodes, their names, and their inode numbers.
//!
//! There is at most one node for each file, and no two files show one number. All of it is in
//! memory, and no lock is taken while one of these is held, except a node's under a table's.

mod links;
mod node;
mod numbering;
mod places;
mod positions;
mod shrinking;
mod state;
mod table;

pub(crate) use self::node::{Node, Watch};
pub(crate) use self::numbering::Numbering;
pub(crate) use self::places::Place;
pub(crate) use self::positions::FurtherNames;
pub(crate) use self::state::{Anchor, Backing, Layer, Stat, UpperFile};
pub(crate) use self::table::Inodes;
pub use self::table::NodeId;
