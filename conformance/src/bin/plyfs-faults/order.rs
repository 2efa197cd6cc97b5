//! Rules for the order of writes and syncs, which hold a trace against a power cut on any filesystem.

use std::collections::BTreeSet;
use std::path::Path;

use crate::calls::{Call, Effect};

/// `acknowledged`: the trace ends where an `fsync` returned.
pub(crate) fn violations(calls: &[Call], upper: &Path, acknowledged: bool) -> Vec<String> {
    // Files with data, and upper directories with copies, that a power cut may still take.
    let (mut unsynced, mut found) = (BTreeSet::new(), Vec::new());
    for call in calls {
        let file = call.paths[0].as_path();
        let rule = match call.effect {
            Effect::Data => {
                unsynced.insert(file);
                continue;
            }
            Effect::Sync => {
                unsynced.remove(file);
                continue;
            }
            Effect::Rename | Effect::Link if call.paths[1].starts_with(upper) => {
                if file.starts_with(upper) {
                    continue;
                }
                unsynced.extend(call.paths[1].parent());
                "a copy shows before its data is synced"
            }
            Effect::Rename if unsynced.remove(file) => {
                unsynced.insert(&call.paths[1]);
                continue;
            }
            Effect::RemoveXattr if call.xattr.ends_with(".overlay.metacopy") => {
                "a metacopy marker goes before the data is synced"
            }
            Effect::SetXattr if call.xattr.ends_with(".overlay.opaque") => {
                "a directory turns opaque before the copies in it are synced"
            }
            _ => continue,
        };
        if unsynced.contains(file) {
            found.push(format!("{rule}: {call}"));
        }
    }
    let left = unsynced.iter().filter(|path| acknowledged && path.starts_with(upper));
    found.extend(left.map(|path| format!("fsync returns before {path:?} is synced")));
    found
}
