//! The file in which macOS keeps another's extended attributes where a filesystem has none.
//!
//! It is AppleDouble (RFC 1740) with two entries, laid out as XNU's `vfs_xattr.c` describes. The
//! first is the Finder's information, followed by a table of attributes and their values. The
//! second is the resource fork. Numbers are big-endian.

use std::collections::BTreeMap;

pub(super) type Attributes = BTreeMap<Vec<u8>, Vec<u8>>;

const SIGNATURE: &[u8] = b"\x00\x05\x16\x07\x00\x02\x00\x00";
const FILLER: &[u8] = b"Mac OS X        ";
const TABLE_MAGIC: &[u8] = b"ATTR";

const FINDER_INFO: &[u8] = b"com.apple.FinderInfo";
const FINDER_ENTRY: usize = 9;
const FINDER_LENGTH: usize = 32;
const RESOURCE_FORK: &[u8] = b"com.apple.ResourceFork";
const FORK_ENTRY: usize = 2;
/// The kernel fills the place of a missing fork with one of this length, which says so.
const BLANK_FORK_LENGTH: usize = 286;
const BLANK_FORK_TAG: &[u8] = b"This resource fork intentionally left blank";

const ENTRY_COUNT_AT: usize = 24;
const ENTRIES_AT: [usize; 2] = [26, 38];
const FINDER_AT: usize = 50;
const TABLE_AT: usize = 84;
const ROW_COUNT_AT: usize = 118;
const ROWS_AT: usize = 120;
/// Before a row's name come the value's offset and length, flags, and the name's length.
const NAME_IN_ROW: usize = 11;
const LONGEST_NAME: usize = 127;
const LARGEST_TABLE: usize = 1 << 16;

fn row_length(name: &[u8]) -> usize {
    (NAME_IN_ROW + name.len() + 1).next_multiple_of(4)
}

/// Leaves out what the format cannot hold.
pub(super) fn encode(attributes: &Attributes) -> Vec<u8> {
    let finder = attributes.get(FINDER_INFO).filter(|value| value.len() == FINDER_LENGTH);
    let fork = attributes.get(RESOURCE_FORK).map_or(&[][..], Vec::as_slice);
    let (mut rows, mut values_at) = (Vec::new(), ROWS_AT);
    for (name, value) in attributes {
        let fits = name.len() <= LONGEST_NAME && values_at + row_length(name) <= LARGEST_TABLE;
        if fits && name != FINDER_INFO && name != RESOURCE_FORK {
            rows.push((name, value));
            values_at += row_length(name);
        }
    }
    let fork_at = values_at + rows.iter().map(|(_, value)| value.len()).sum::<usize>();
    let words = |words: &[usize]| -> Vec<u8> {
        words.iter().flat_map(|&word| (word as u32).to_be_bytes()).collect()
    };

    let mut file = [SIGNATURE, FILLER, &[0, 2]].concat();
    file.extend(words(&[FINDER_ENTRY, FINDER_AT, fork_at - FINDER_AT]));
    file.extend(words(&[FORK_ENTRY, fork_at, fork.len()]));
    file.extend(finder.into_iter().flatten());
    file.resize(TABLE_AT, 0);
    file.extend(TABLE_MAGIC);
    file.extend(words(&[0, fork_at, values_at, fork_at - values_at]));
    file.resize(ROW_COUNT_AT, 0);
    file.extend((rows.len() as u16).to_be_bytes());
    let mut value_at = values_at;
    for &(name, value) in &rows {
        let end = file.len() + row_length(name);
        file.extend(words(&[value_at, value.len()]));
        file.extend([0, 0, name.len() as u8 + 1]);
        file.extend(name);
        file.resize(end, 0);
        value_at += value.len();
    }
    file.extend(rows.iter().flat_map(|&(_, value)| value));
    file.extend(fork);
    file
}

/// Gives nothing for a file that is not whole, or that holds more than attributes.
pub(super) fn decode(file: &[u8]) -> Option<Attributes> {
    let part = |at: usize, length: usize| file.get(at..at.checked_add(length)?);
    let number = |at, width| {
        Some(part(at, width)?.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    };
    let extent = |at| part(number(at, 4)?, number(at + 4, 4)?);
    let entry = |at, kind| extent(at + 4).filter(|_| number(at, 4) == Some(kind));
    if !file.starts_with(SIGNATURE) || number(ENTRY_COUNT_AT, 2)? != 2 {
        return None;
    }
    let (finder, fork) = (entry(ENTRIES_AT[0], FINDER_ENTRY)?, entry(ENTRIES_AT[1], FORK_ENTRY)?);

    let mut attributes = Attributes::new();
    let (finder, table) = finder.split_at_checked(FINDER_LENGTH)?;
    if finder != [0; FINDER_LENGTH] {
        attributes.insert(FINDER_INFO.into(), finder.into());
    }
    let is_blank = fork.len() == BLANK_FORK_LENGTH && fork[16..].starts_with(BLANK_FORK_TAG);
    if !fork.is_empty() && !is_blank {
        attributes.insert(RESOURCE_FORK.into(), fork.into());
    }
    if table.is_empty() {
        return Some(attributes);
    }
    part(TABLE_AT, TABLE_MAGIC.len()).filter(|&magic| magic == TABLE_MAGIC)?;
    // Rows that share their bytes could otherwise claim far more memory than the file takes.
    let (mut row, mut unclaimed) = (ROWS_AT, table.len());
    for _ in 0..number(ROW_COUNT_AT, 2)? {
        let name = part(row + NAME_IN_ROW, number(row + NAME_IN_ROW - 1, 1)?)?;
        let name =
            name.strip_suffix(b"\0").filter(|name| !name.is_empty() && !name.contains(&0))?;
        let value = extent(row)?;
        unclaimed = unclaimed.checked_sub(value.len())?;
        attributes.insert(name.into(), value.into());
        row += row_length(name);
    }
    Some(attributes)
}

/// Whether further writes could make it such a file. They may come in any order.
pub(super) fn may_be_unfinished(file: &[u8]) -> bool {
    file.iter().zip(SIGNATURE).all(|(&byte, &wanted)| byte == wanted || byte == 0)
}
