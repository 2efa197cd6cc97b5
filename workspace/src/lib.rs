//! An upper layer as a body of changes: making its folders, and listing, patching, applying or
//! committing what it holds, in this process. [`named`] keeps such changes as a history of steps.
//!
//! Only an apply writes to a lower layer. Much here may enter a user namespace to get at the user's
//! own files, so call it before starting a thread. Not a stable interface.
#![expect(missing_docs, reason = "only plyfs uses this crate, and plain names need none")]

mod commit;
mod guest_upper;
mod held;
mod keep;
pub mod layers;
mod listing;
pub mod named;
mod owner;
pub mod partial;
pub mod patch;
mod problem;
mod review;
pub mod run;
mod selection;
mod text;

pub use commit::{CommitRequest, read_as_written};
pub use guest_upper::GuestUpper;
pub use held::{Held, plainly};
pub use listing::{Json, Listing, Tally};
pub use owner::{as_owner, enter_namespace, is_denied};
pub use problem::Problem;
pub use review::{Form, Review, Shown};
pub use selection::Selection;
pub use text::Text;
