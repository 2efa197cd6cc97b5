//! Lists what the command changed. It goes to stderr, since stdout is the command's.

use std::fmt::Write;

use anyhow::{Context, Result};
use plyfs_overlay::{Change, ChangeKind, ChangeSet, Config};
use serde_json::json;

use crate::output::{self, inert, lossy};

pub(super) fn print(config: &Config, discard: bool, as_json: bool) -> Result<()> {
    let changes =
        ChangeSet::open(config).and_then(|set| set.list()).context("cannot list the changes")?;
    let kept_in = config.upper.as_ref().filter(|_| !discard);
    if as_json {
        let entry =
            |c: &Change| json!({"path": lossy(&c.path), "kind": kind(c), "is_dir": c.is_dir});
        let changes: Vec<_> = changes.iter().map(entry).collect();
        let report = json!({"changes": changes, "upper": kept_in.map(lossy)});
        output::to_stderr(&format!("{report}\n"));
        return Ok(());
    }
    let mut text = String::new();
    for change in &changes {
        let slash = if change.is_dir { "/" } else { "" };
        writeln!(text, "{:<9} {}{slash}", kind(change), inert(&change.path))?;
    }
    output::to_stderr(&text);
    let plural = if changes.len() == 1 { "" } else { "s" };
    output::note(match (changes.len(), kept_in) {
        (0, _) => "no changes".into(),
        (count, Some(upper)) => format!("{count} change{plural} kept in {}", inert(upper)),
        (count, None) => format!("{count} change{plural} discarded"),
    });
    Ok(())
}

fn kind(change: &Change) -> &'static str {
    match change.kind {
        ChangeKind::Added => "added",
        ChangeKind::Deleted => "deleted",
        ChangeKind::Renamed => "renamed",
        ChangeKind::Metadata => "metadata",
        _ => "modified",
    }
}
