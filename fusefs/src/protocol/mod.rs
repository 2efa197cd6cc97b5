//! FUSE's requests and replies, as every transport hands them over. Flags have Linux's numbers.

mod counts;
mod reply;
mod request;

pub use counts::Requests;
pub use reply::{Entry, Listed, Payload, Reply};
pub use request::{Bytes, Kind, Operation, Request, Write};

/// The most data in one request or reply.
pub const LARGEST_DATA: usize = 1 << 20;
/// How many requests that nobody waits for, such as read-ahead, a client may have under way.
pub const MOST_IN_BACKGROUND: u16 = 64;
