//! The form in which the portable build stores a name that its filesystem would take for another.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use super::{ESCAPED, is_plain_name};

pub(super) fn escape(name: &OsStr) -> OsString {
    let mut stored = ESCAPED.to_vec();
    for &byte in name.as_bytes() {
        match byte {
            b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-' => stored.push(byte),
            _ => stored.extend(format!("%{byte:02x}").bytes()),
        }
    }
    OsString::from_vec(stored)
}

/// The name that `stored` stands for, if it is just what [`escape`] gives.
pub(super) fn unescape(stored: &OsStr) -> Option<OsString> {
    let mut pieces = stored.as_bytes().strip_prefix(ESCAPED)?.split(|&byte| byte == b'%');
    let mut name = pieces.next()?.to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        name.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?);
        name.extend(rest);
    }
    Some(OsString::from_vec(name)).filter(|name| is_plain_name(name) && escape(name) == stored)
}

#[test]
fn fuzzed_escaped_names_come_back() {
    let sound = ["Makefile", "100% caf\u{e9}.txt"].map(|name| escape(name.as_ref()).into_vec());
    plyfs_fuzz::Fuzzer::text("escaped names", &sound).run(|bytes| {
        let name = OsStr::from_bytes(bytes);
        assert_eq!(unescape(&escape(name)).as_deref(), is_plain_name(name).then_some(name));
        unescape(name).inspect(|meant| assert!(!meant.as_bytes().contains(&b'/'))).is_some()
    });
}
