//! The extended attributes by which a layer says how it merges. Only [`Namespace`] is stable.

pub mod oci;
mod rules;
pub mod stored_stat;
mod xattr_names;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use plyfs_host::{Object, is_plain_name};
use rustix::io::Errno;

use crate::markers::oci::OPAQUE_KEYS;
use crate::markers::stored_stat::StoredStat;
use crate::{Device, Error, FileKind, Metadata, Result};
pub use rules::{Rules, StatOverride};

/// Where the overlay's own extended attributes live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Namespace {
    /// `trusted.overlay.*`, which only real root can read and write.
    Trusted,
    /// `user.overlay.*`
    #[default]
    User,
}

pub const OPAQUE: &str = "opaque";
pub const WHITEOUT: &str = "whiteout";
pub const REDIRECT: &str = "redirect";
pub const METACOPY: &str = "metacopy";
pub const IMPURE: &str = "impure";
pub const ORIGIN: &str = "origin";
pub const NLINK: &str = "nlink";
/// Ours: the lower entry whose inode number a copy keeps.
pub const SOURCE: &str = "plyfs.source";
/// Ours: a [`StoredStat`] for a copy whose owner the server could not set.
pub const OWNER: &str = "plyfs.owner";
/// Ours, on a layer's root: the version of the portable format that the layer is in.
pub const PORTABLE_FORMAT: &str = "plyfs.portable";

impl Namespace {
    pub(crate) fn prefix(self) -> &'static [u8] {
        match self {
            Self::Trusted => b"trusted.overlay.",
            Self::User => b"user.overlay.",
        }
    }

    /// The attribute that holds `marker`.
    #[doc(hidden)]
    pub fn key(self, marker: &str) -> OsString {
        OsString::from_vec([self.prefix(), marker.as_bytes()].concat())
    }
}

/// Where the layers below hold an entry that was renamed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Redirect {
    /// Another name in the same directory.
    Sibling(OsString),
    /// A path from the root.
    Absolute(Vec<OsString>),
}

impl Redirect {
    pub fn parse(value: &[u8]) -> Option<Self> {
        let name = |bytes| Some(OsStr::from_bytes(bytes)).filter(|name| is_plain_name(name));
        match value.strip_prefix(b"/") {
            Some(path) => {
                let names = path.split(|&byte| byte == b'/').map(|part| name(part).map(Into::into));
                names.collect::<Option<_>>().map(Self::Absolute)
            }
            None => name(value).map(|name| Self::Sibling(name.into())),
        }
    }
}

/// The markers of one file or directory.
#[derive(Debug, Default)]
pub struct Markers {
    pub opaque: bool,
    pub whiteout: bool,
    pub metacopy: bool,
    /// The directory may hold copies of lower entries.
    pub impure: bool,
    pub has_source: bool,
    pub stored_stat: Option<StoredStat>,
    /// The file has no extended attribute that programs see.
    pub bare: bool,
    redirect: Option<Vec<u8>>,
}

pub fn is_whiteout_device(metadata: &Metadata) -> bool {
    metadata.kind == FileKind::CharDevice && metadata.rdev == Device::default()
}

impl Markers {
    /// Also puts a stored owner into `metadata`. One system call for a file that has no marker.
    pub fn read(object: Object<'_>, metadata: &mut Metadata, rules: &Rules) -> Result<Self> {
        let mut markers = Self { bare: true, ..Self::default() };
        let is_file = metadata.kind == FileKind::File;
        let keys = object.xattr_names()?;
        for key in &keys {
            markers.bare &= rules.shown_name(key).is_none();
            let value = || object.xattr(key);
            let says_opaque =
                || Ok::<_, Error>(metadata.is_dir() && value()?.is_some_and(|v| v == b"y"));
            if rules.oci_whiteouts && OPAQUE_KEYS.iter().any(|opaque| key == opaque) {
                markers.opaque |= says_opaque()?;
            }
            let Some(marker) = key.as_bytes().strip_prefix(rules.namespace.prefix()) else {
                continue;
            };
            match str::from_utf8(marker).unwrap_or_default() {
                OPAQUE => markers.opaque |= says_opaque()?,
                WHITEOUT => markers.whiteout = is_file && metadata.size == 0,
                METACOPY if is_file => {
                    check_metacopy(&value()?.unwrap_or_default())?;
                    markers.metacopy = true;
                }
                IMPURE => markers.impure = true,
                REDIRECT => markers.redirect = value()?,
                SOURCE => markers.has_source = true,
                OWNER if rules.stored_owners => {
                    markers.stored_stat =
                        value()?.map(|text| parse_stat(key, &text)).transpose()?;
                }
                _ => {}
            }
        }
        let overrides = rules.stat_override.into_iter().chain(StatOverride::ALL);
        let mut overrides = overrides.map(|kind| OsStr::new(kind.key()));
        if rules.stat_override.is_some()
            && let Some(key) = overrides.find(|key| keys.iter().any(|other| other == key))
        {
            markers.stored_stat =
                object.xattr(key)?.map(|text| parse_stat(key, &text)).transpose()?;
        }
        if let Some(stored) = &markers.stored_stat {
            stored.apply(metadata);
        }
        Ok(markers)
    }

    pub fn has_redirect(&self) -> bool {
        self.redirect.is_some()
    }

    pub fn redirect(&self) -> Result<Option<Redirect>> {
        let parse = |value: &Vec<u8>| {
            Redirect::parse(value).ok_or_else(|| {
                let cause = format!("its redirect \"{}\" is malformed", value.escape_ascii());
                let climbs =
                    value.split(|&byte| byte == b'/').any(|name| matches!(name, b"." | b".."));
                Error::because(if climbs { Errno::ACCESS } else { Errno::INVAL }, cause)
            })
        };
        self.redirect.as_ref().map(parse).transpose()
    }
}

/// The marker is empty, or has a header of four bytes. A digest after it counts only with `verity`.
fn check_metacopy(value: &[u8]) -> Result<()> {
    match value.len() {
        1..4 => Err(Error::because(Errno::IO, "its metacopy marker is cut short")),
        _ => Ok(()),
    }
}

fn parse_stat(key: &OsStr, text: &[u8]) -> Result<StoredStat> {
    StoredStat::parse(text).ok_or_else(|| {
        let cause =
            format!("its {} is \"{}\", not uid:gid:mode", key.display(), text.escape_ascii());
        Error::because(Errno::IO, cause)
    })
}

/// The refusal of an entry whose meaning needs redirects.
pub fn redirect_refused() -> Error {
    let cause = "it has a redirect, which is not followed; mount with redirect_dir=follow or on";
    Error::because(Errno::PERM, cause)
}

/// The refusal of a file whose data lies in a layer below.
pub fn metacopy_refused() -> Error {
    Error::because(Errno::PERM, "it holds only metadata; mount with metacopy=on")
}

/// The refusal of a metacopy file whose data no layer has.
pub fn metacopy_data_missing() -> Error {
    let cause = "it holds only metadata, and no lower layer has its data; mount it over the layers that it was written on";
    Error::because(Errno::IO, cause)
}
