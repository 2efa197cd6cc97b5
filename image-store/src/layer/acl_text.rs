//! ACLs as GNU tar and star write them, turned into the form that extended attributes hold.

const VERSION: u32 = 2;
const NO_ID: u32 = u32::MAX;

/// `None` if an entry is malformed or names a user without a number.
pub(super) fn parse(text: &[u8]) -> Option<Vec<u8>> {
    let lines = str::from_utf8(text).ok()?.split([',', '\n']);
    let lines = lines.filter_map(|line| line.split('#').next()).map(str::trim);
    let entries = lines.filter(|line| !line.is_empty()).map(entry);
    let mut entries = entries.collect::<Option<Vec<_>>>()?;
    entries.sort_unstable();
    let mut acl = VERSION.to_le_bytes().to_vec();
    for (tag, id, rights) in entries {
        acl.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    Some(acl)
}

/// An access ACL of three entries says no more than the mode, and filesystems do not keep it.
pub(super) fn is_trivial(acl: &[u8]) -> bool {
    acl.len() <= size_of_val(&VERSION) + 3 * 8
}

fn entry(text: &str) -> Option<(u16, u32, u16)> {
    let mut fields = text.split(':');
    let (class, name, rights) = (fields.next()?, fields.next()?, fields.next()?);
    let id = match name {
        "" => NO_ID,
        "root" => 0,
        _ => fields.next().unwrap_or(name).parse().ok()?,
    };
    let tag = match (class.get(..1)?, name.is_empty()) {
        ("u", true) => 0x01,
        ("u", false) => 0x02,
        ("g", true) => 0x04,
        ("g", false) => 0x08,
        ("m", true) => 0x10,
        ("o", true) => 0x20,
        _ => return None,
    };
    let bit = |letter, bit| if rights.contains(letter) { bit } else { 0 };
    Some((tag, id, bit('r', 4) | bit('w', 2) | bit('x', 1)))
}
