//! Where the history is kept. The dashboard includes this file, so that both look in one place.

use std::env;
use std::path::PathBuf;

/// `None` if none of the variables is set.
pub(crate) fn default() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let data = variable("XDG_DATA_HOME").or_else(|| Some(variable("HOME")?.join(".local/share")));
    variable("PLYFS_BENCH_HISTORY").or_else(|| Some(data?.join("plyfs/bench/history.jsonl")))
}
