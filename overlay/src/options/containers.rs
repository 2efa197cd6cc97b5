//! The options that container tools and users of fuse-overlayfs give.

use std::time::Duration;

use plyfs_layer_index::StatOverride;

use super::IdRange;
use super::parse::{Item, Result, SetFlag, SetValue};

pub(super) const FLAGS: &[(&str, SetFlag)] = &[
    ("squash_to_root", |c| {
        // A named id wins in either order.
        c.users.squash.get_or_insert(0);
        c.groups.squash.get_or_insert(0);
    }),
    ("static_nlink", |c| c.static_nlink = true),
    ("noacl", |c| c.no_acl = true),
    ("ino32_t", |c| c.ino_32_bits = true),
];

pub(super) const VALUES: &[(&str, SetValue)] = &[
    ("oci_whiteouts", |c, item| item.switch().map(|on| c.oci_whiteouts = on)),
    ("uidmapping", |c, item| ranges(item).map(|ranges| c.users.ranges = ranges)),
    ("gidmapping", |c, item| ranges(item).map(|ranges| c.groups.ranges = ranges)),
    ("squash_to_uid", |c, item| id(item).map(|id| c.users.squash = Some(id))),
    ("squash_to_gid", |c, item| id(item).map(|id| c.groups.squash = Some(id))),
    ("noxattrs", |c, item| numeric_switch(item).map(|on| c.no_xattrs = on)),
    // Any other value has always been accepted, and leaves it off.
    ("writeback", |c, item| {
        c.writeback = numeric_switch(item).or_else(|_| item.switch()).unwrap_or(false);
        Ok(())
    }),
    ("xattr_permissions", |c, item| {
        c.stat_override = match item.value.map_or(Ok("2"), |_| item.one_of(&["0", "1", "2"]))? {
            "0" => None,
            "1" => Some(StatOverride::Security),
            _ => Some(StatOverride::Containers),
        };
        Ok(())
    }),
    ("timeout", |c, item| {
        let seconds = item.parsed::<f64>().filter(|&seconds| seconds >= 0.0);
        let seconds = seconds.ok_or_else(|| item.bad("it takes seconds, such as 0 or 1.5"))?;
        c.cache_timeout = Duration::try_from_secs_f64(seconds).ok();
        Ok(())
    }),
    ("context", |c, item| label(c, "context", item)),
    ("fscontext", |c, item| label(c, "fscontext", item)),
    ("defcontext", |c, item| label(c, "defcontext", item)),
    ("rootcontext", |c, item| label(c, "rootcontext", item)),
];

/// Taken with any value or none. They tune another server, or are for mount(8) to apply.
#[rustfmt::skip]
pub(super) const WITHOUT_EFFECT: &[&str] = &[
    "threaded", "fast_ino", "fast_ino_check", "kernel_cache", "clone_fd",
    "splice_read", "splice_write", "splice_move", "no_splice_read", "no_splice_write",
    "no_splice_move", "max_write", "max_idle_threads", "max_threads",
    "private", "rprivate", "shared", "rshared", "slave", "rslave", "unbindable", "runbindable",
];

/// Whether the comma between `item` and `next` is part of the item's value.
pub(super) fn continues(item: &Item, next: &[u8]) -> bool {
    match item.value {
        Some([b'"', rest @ ..]) if item.name.ends_with(b"context") => !rest.contains(&b'"'),
        Some(_) if item.name.ends_with(b"idmapping") => {
            next.first().is_some_and(u8::is_ascii_digit)
        }
        _ => false,
    }
}

fn numeric_switch(item: &Item) -> Result<bool> {
    let number = item.value.map_or(Some(1), |_| item.parsed::<u32>());
    Ok(number.ok_or_else(|| item.bad("its value must be 0 or 1"))? != 0)
}

fn id(item: &Item) -> Result<u32> {
    item.parsed().filter(|&id| id != u32::MAX).ok_or_else(|| item.bad("it takes a numeric id"))
}

fn ranges(item: &Item) -> Result<Vec<IdRange>> {
    let malformed =
        || item.bad("it takes triples STORED:SHOWN:LENGTH, such as 0:1000:1:1:100000:65536");
    let text = item.parsed::<String>().ok_or_else(malformed)?;
    let numbers = text.split([':', ',']).filter(|number| !number.is_empty()).map(str::parse);
    let numbers: Vec<u32> =
        numbers.collect::<std::result::Result<_, _>>().map_err(|_| malformed())?;
    let (triples, []) = numbers.as_chunks() else { return Err(malformed()) };
    let mut ranges = Vec::<IdRange>::new();
    for &[stored, shown, length] in triples {
        if length == 0 || stored.max(shown).checked_add(length).is_none() {
            return Err(item.bad("each range needs at least one id, and none above 4294967294"));
        }
        let meets =
            |start: u32, other: u32, others| start < other + others && other < start + length;
        if ranges
            .iter()
            .any(|r| meets(stored, r.stored, r.length) || meets(shown, r.shown, r.length))
        {
            return Err(item.bad(format!("{stored}:{shown}:{length} overlaps an earlier range")));
        }
        ranges.push(IdRange { stored, shown, length });
    }
    Ok(ranges)
}

fn label(config: &mut super::Config, name: &'static str, item: &Item) -> Result {
    let text = item.parsed::<String>().unwrap_or_default();
    let label = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(&text);
    if label.is_empty() || label.contains('"') {
        return Err(item.bad("it takes a label, in double quotes if that has a comma"));
    }
    config.selinux_labels.insert(name, label.into());
    Ok(())
}
