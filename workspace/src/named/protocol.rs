//! What can be asked of whoever holds a workspace, and the answers.

use std::fmt;

use plyfs_host::terminal::inert;
use serde::{Deserialize, Serialize};

use super::journal::{Exit, Step};
use crate::{Listing, Review, Selection, Shown, Text};

/// A server says this first, once it is sure to answer.
pub(super) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// It is followed by the entrance to the view, and then by `End`.
    Begin(Vec<Text>),
    End(Exit),
    Log,
    Review {
        review: Review,
        step: Option<usize>,
    },
    Undo {
        to: Option<usize>,
    },
    Discard(Selection),
    Apply {
        paths: Selection,
        force: bool,
        dry_run: bool,
    },
    Fork(String),
    Remove,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Done,
    Ended(Ended),
    Steps(Vec<Step>),
    Shown(Shown),
    Applied(Applied),
    Conflicts(Conflicts),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply {
    /// What the user should be told besides.
    pub notes: Vec<String>,
    pub answer: Result<Answer, String>,
}

/// A step that was just made, and what it changed if that was listed.
#[derive(Serialize, Deserialize)]
pub struct Ended {
    pub step: Step,
    pub changes: Listing,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Applied {
    pub changes: Listing,
    /// The files that hold the edits of both sides.
    pub merged: Vec<Text>,
}

/// Why an apply has changed nothing.
#[derive(Serialize, Deserialize)]
pub struct Conflicts(pub Vec<Text>);

impl fmt::Display for Conflicts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "applied nothing, since these have changed on both sides and cannot be merged:"
        )?;
        self.0.iter().try_for_each(|path| writeln!(f, "  {}", inert(&**path)))?;
        write!(
            f,
            "`plyfs discard` with a path keeps the real one, and `plyfs apply --force` overwrites it"
        )
    }
}

impl fmt::Debug for Conflicts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Conflicts {}
