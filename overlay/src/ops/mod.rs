//! The operations of an [`Overlay`](crate::Overlay), with a file for each kind.
//!
//! Each change has one step that makes it visible, and the steps before it show nothing.

mod attributes;
mod create;
mod data;
mod open;
mod read_ahead;
mod read_dir;
mod remove;
mod rename;
mod sync;
mod xattr;

pub use self::create::NewFile;
pub use self::data::Seek;
pub use self::read_dir::DirEntry;
pub(crate) use self::read_dir::Positions;
pub use self::rename::RenameMode;
pub(crate) use self::sync::Arrivals;
pub use self::xattr::XattrMode;
