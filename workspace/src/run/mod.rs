//! The layers of one `plyfs run`. Its changes are lost only if they were to be discarded.

mod apply;
pub mod container;
mod image_root;
mod layout;
mod user;
mod volume;

pub use apply::apply;
pub use layout::{Layout, Plan, Purpose, Shape};
