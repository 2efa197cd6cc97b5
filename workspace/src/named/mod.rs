//! Named workspaces: changes that outlive their commands, as a history of steps.
//!
//! Commands write to one upper. When a step ends, what that holds is sealed as a layer that never
//! changes again. A state is thus a short list of layers, and an undo or a fork only copies a list.
//! One line of the journal makes each step count, so a crash leaves the state before it or after.
//!
//! | Module | Its job |
//! |---|---|
//! | `journal` | the steps, on the disk |
//! | `store` | where workspaces and layers lie, and making and removing them |
//! | `lineage` | which earlier state a fork's apply has brought to the real files |
//! | `merge` | settling what has changed on both sides |
//! | `session` | the operations, for the one process that holds a workspace |
//! | `protocol` | asking for them |
//! | `service` | the server that holds a workspace while its view is in use |
//! | `client` | reaching that server, or doing without one |

mod client;
mod journal;
mod lineage;
mod merge;
mod protocol;
mod service;
mod session;
mod store;

pub use client::{Client, Visit};
pub use journal::{Action, Exit, Step, Summary};
pub use protocol::{Applied, Conflicts, Ended};
pub use service::serve;
pub use store::{Overview, Store, Workspace};
