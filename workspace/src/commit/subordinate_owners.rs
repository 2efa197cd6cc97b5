//! Layers that a rootless command wrote with its user's subordinate ids.
//!
//! Those are the host's names for the image's users. In the user namespace that `run` makes, the
//! kernel turns them back, in owners, ACLs and capabilities alike, and lets their files be read.

use std::cell::Cell;
use std::fs;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail, ensure};
use plyfs_overlay::{Config, is_real_root, visit_ids};
use plyfs_sandbox::Identity;
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use crate::enter_namespace;

/// Users or groups.
struct Ids {
    own: u32,
    /// Whoever they are granted to.
    subordinate: Vec<Range<u64>>,
    highest_found: Cell<Option<u32>>,
    /// Where a namespace lists those that it has.
    map: &'static str,
}

/// Enters that namespace if the layers of `config` need it. There are no threads yet.
pub(super) fn translate(config: &Config) -> Result<()> {
    let users = Ids::new(geteuid().as_raw(), "/etc/subuid", "/proc/self/uid_map")?;
    let groups = Ids::new(getegid().as_raw(), "/etc/subgid", "/proc/self/gid_map")?;
    let (is_root, both) = (users.own == 0, [&users, &groups]);
    // The root of a user namespace sees them translated already.
    if both.iter().all(|ids| ids.subordinate.is_empty()) || is_root && !is_real_root() {
        return Ok(());
    }
    let mut is_partly_unread = false;
    for layer in config.upper.iter().chain(&config.lowers) {
        let owner = layer.metadata().with_context(|| format!("cannot read {layer:?}"))?.uid();
        if is_root && owner == 0 {
            continue;
        }
        match visit_ids(layer, &|id| users.note(id), &|id| groups.note(id)) {
            Err(error) if error.is(Errno::ACCESS) => is_partly_unread = true,
            visited => visited.with_context(|| format!("cannot read {layer:?}"))?,
        }
        if is_root && let Some(id) = both.iter().find_map(|ids| ids.highest_found.get()) {
            bail!(
                "{layer:?} has files with the subordinate id {id}, which means another in an \
                 image; run this as the folder's owner, user {owner}"
            );
        }
    }
    if both.iter().any(|ids| ids.highest_found.get().is_some()) {
        enter_namespace(Identity::Root).context("its files have subordinate ids")?;
        both.iter().try_for_each(|ids| ids.require_mapped())?;
    } else if is_partly_unread && !is_root && config.image.is_some() {
        enter_namespace(Identity::Root).context("some of its folders may not be read")?;
    }
    Ok(())
}

impl Ids {
    fn new(own: u32, table: &str, map: &'static str) -> Result<Self> {
        let subordinate = ranges_in(table, |line| line.split(':').collect())?;
        Ok(Self { own, subordinate, highest_found: Cell::new(None), map })
    }

    fn note(&self, id: u32) {
        if id != self.own && self.subordinate.iter().any(|range| range.contains(&id.into())) {
            self.highest_found.set(self.highest_found.get().max(Some(id)));
        }
    }

    fn require_mapped(&self) -> Result<()> {
        let Some(id) = self.highest_found.get() else { return Ok(()) };
        let mapped = ranges_in(self.map, |line| line.split_whitespace().collect())?;
        ensure!(
            mapped.iter().any(|range| range.contains(&id.into())),
            "its files have the subordinate id {id}, which cannot be mapped for you; run this as \
             the user who wrote them, with newuidmap and newgidmap installed"
        );
        Ok(())
    }
}

/// Both kinds of table have lines of three fields, which end in the host's first id and a count.
fn ranges_in(table: &str, split: fn(&str) -> Vec<&str>) -> Result<Vec<Range<u64>>> {
    let text = match fs::read(table) {
        // Then `run` has mapped none either.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            Vec::new()
        }
        read => read.with_context(|| format!("cannot read {table}"))?,
    };
    let range = |line: &str| {
        let [_, first, count] = *split(line.trim()) else { return None };
        let [first, count] = [first, count].map(|number| number.parse::<u32>().ok().map(u64::from));
        Some(first?..first? + count?)
    };
    Ok(String::from_utf8_lossy(&text).lines().filter_map(range).collect())
}
