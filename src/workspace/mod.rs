//! Work on a whole upper layer, given as LAYERS or as a MOUNTPOINT.

mod binary_patch;
mod held;
mod job;
mod keep;
mod listing;
mod patch;
mod problem;
mod target;

pub(crate) use held::{Held, as_owner};
pub(crate) use job::{Job, Outcome};
pub(crate) use listing::Listing;
pub(crate) use problem::Problem;
pub(crate) use target::{Target, TargetArgs, for_reading};
