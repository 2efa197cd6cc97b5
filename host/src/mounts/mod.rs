//! This process's mount table. Reading it sends no request to any FUSE server.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod sys;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use crate::PORTABLE;
pub use sys::mount_table;

/// One mount.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MountEntry {
    /// The major and minor number of the filesystem; on macOS, the halves of its id.
    pub device: (u32, u32),
    /// Where it is mounted.
    pub mountpoint: PathBuf,
    /// The filesystem type, such as `overlay` or `fuse.plyfs`.
    pub kind: OsString,
    /// The source given at mount time.
    pub source: OsString,
    /// The superblock's options, still with octal escapes. macOS has only `user_id`.
    options: Vec<u8>,
}

impl MountEntry {
    /// Whether this is kernel overlayfs, whoever mounted it.
    pub fn is_kernel_overlay(&self) -> bool {
        self.kind == "overlay"
    }

    /// The value of the option `name`, which is empty for a flag.
    pub fn option(&self, name: &str) -> Option<OsString> {
        self.values(name).next()
    }

    /// The value of each option `name`.
    pub fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = OsString> + 'a {
        let items = self.options.split(|&byte| byte == b',');
        items.filter_map(|item| match item.strip_prefix(name.as_bytes())? {
            [] => Some(OsString::new()),
            [b'=', value @ ..] => Some(decode(value)),
            _ => None,
        })
    }
}

/// Gives a mount of plyfs through NFS the type that one through FUSE has.
fn kind_of(kind: OsString, source: &OsStr) -> OsString {
    let is_ours = PORTABLE && source.as_bytes().ends_with(b">:/plyfs");
    if is_ours { "fuse.plyfs".into() } else { kind }
}

/// Undoes the table's `\ooo` escapes.
fn decode(mut text: &[u8]) -> OsString {
    let mut plain = Vec::with_capacity(text.len());
    loop {
        let (byte, rest) = match *text {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), &text[4..])
            }
            [byte, ..] => (byte, &text[1..]),
            [] => return OsString::from_vec(plain),
        };
        plain.push(byte);
        text = rest;
    }
}
