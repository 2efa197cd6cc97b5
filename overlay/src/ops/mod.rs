//! The operations of an [`Overlay`](crate::Overlay), with a file for each kind.
//!
//! Each change has one step that makes it visible, and the steps before it show nothing.

mod attributes;
mod create;
mod data;
mod guesses;
mod lookup;
mod lowers;
mod read_ahead;
mod read_dir;
mod remove;
mod rename;
mod statfs;
mod sync;
mod way_back;
mod xattr;

pub use self::create::NewFile;
pub use self::data::Seek;
pub use self::guesses::ReadOrder;
pub use self::read_dir::DirEntry;
pub use self::rename::RenameMode;
pub use self::statfs::Space;
pub use self::way_back::WayBack;
pub use self::xattr::XattrMode;
