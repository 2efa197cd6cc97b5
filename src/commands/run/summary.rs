//! Lists what the command changed. It goes to stderr, since stdout is the command's.

use std::io::{IsTerminal, stderr};
use std::path::Path;

use plyfs_workspace::Listing;
use serde_json::json;

use crate::output::{self, Format, inert, lossy};

/// What became of the changes.
#[derive(Clone, Copy)]
pub(super) enum Fate<'a> {
    Discarded,
    Kept(&'a Path),
    /// With the workspace's name and the step's number.
    Step(&'a str, usize),
    Applied,
}

pub(super) fn print(changes: &Listing, fate: Fate<'_>, format: Format) {
    if format.json {
        let mut report =
            json!({"changes": changes.json(), "outside": changes.outside_json(), "upper": null});
        match fate {
            Fate::Discarded => {}
            Fate::Kept(upper) => report["upper"] = lossy(upper).into(),
            Fate::Step(name, step) => {
                (report["workspace"], report["step"]) = (name.into(), step.into())
            }
            Fate::Applied => report["applied"] = true.into(),
        }
        return output::to_stderr(&format!("{report}\n"));
    }
    output::to_stderr(&if stderr().is_terminal() {
        changes.for_terminal()
    } else {
        changes.to_string()
    });
    output::note(match fate {
        _ if changes.is_empty() => "no changes".into(),
        Fate::Step(name, step) => {
            format!("{} kept in the workspace {name}, as step {step}", changes.count())
        }
        Fate::Discarded => format!("{} discarded", changes.count()),
        Fate::Kept(upper) => format!("{} kept in {}", changes.count(), inert(upper)),
        Fate::Applied => format!("{} applied", changes.count()),
    });
}
