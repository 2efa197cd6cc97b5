//! The system and the processor that an image is for.

use std::str::FromStr;
use std::{env, fmt, io};

use serde::{Deserialize, Serialize};

use crate::error::refuse;
use crate::oci::go_json::or_empty;

/// Written as `linux/arm64`, `linux/arm/v7` or just `arm64`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    #[serde(deserialize_with = "or_empty")]
    pub(crate) os: String,
    #[serde(deserialize_with = "or_empty")]
    pub(crate) architecture: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    variant: Option<String>,
}

impl Platform {
    /// Always Linux: a Mac runs images in a VM.
    pub(crate) fn native() -> Self {
        let system = rustix::system::uname();
        // Such as armv6l, which cannot run what is built for ARMv7.
        let machine = system.machine().to_str().ok().filter(|name| name.starts_with("armv"));
        let architecture = match env::consts::ARCH {
            "powerpc64" if cfg!(target_endian = "little") => "ppc64le",
            "arm" => machine.unwrap_or("arm"),
            other => other,
        };
        Self::new("linux", architecture, None)
    }

    /// With the names that OCI uses for those of uname(1), Debian and Rust.
    fn new(os: &str, architecture: &str, variant: Option<&str>) -> Self {
        let architecture = architecture.to_ascii_lowercase();
        let (architecture, implied) = match &*architecture {
            "x86_64" | "x86-64" => ("amd64", None),
            "aarch64" => ("arm64", None),
            "x86" | "i386" | "i686" => ("386", None),
            "armv5l" | "armv5tel" | "armv5tejl" => ("arm", Some("v5")),
            "armel" | "armv6" | "armv6l" => ("arm", Some("v6")),
            "armhf" | "armv7" | "armv7l" => ("arm", Some("v7")),
            "armv8l" => ("arm", Some("v8")),
            "ppc64el" => ("ppc64le", None),
            "powerpc64" => ("ppc64", None),
            "loongarch64" => ("loong64", None),
            other => (other, None),
        };
        let variant = variant.filter(|variant| !variant.is_empty()).or(implied).map(|variant| {
            let prefix = if variant.starts_with(|c: char| c.is_ascii_digit()) { "v" } else { "" };
            format!("{prefix}{}", variant.to_ascii_lowercase())
        });
        Self { os: os.to_ascii_lowercase(), architecture: architecture.into(), variant }
    }

    /// How well `offered` serves; lower is better. A processor also runs what is built for older ones.
    pub(crate) fn distance(&self, offered: &Self) -> Option<u32> {
        const UNSTATED: u32 = 1 << 20;
        let offered = Self::new(&offered.os, &offered.architecture, offered.variant.as_deref());
        if (&self.os, &self.architecture) != (&offered.os, &offered.architecture) {
            return None;
        }
        let is_stated = self.variant.is_some() && offered.variant.is_some();
        match (self.level(), offered.level()) {
            _ if self.variant == offered.variant => Some(0),
            (Some(ours), Some(theirs)) if theirs <= ours => Some(ours - theirs),
            _ if is_stated => None,
            (_, theirs) => Some(UNSTATED + theirs.unwrap_or(UNSTATED)),
        }
    }

    /// A variant such as `v7` or `v8.2`, as a number that grows with it.
    fn level(&self) -> Option<u32> {
        let variant = self.variant.as_deref().unwrap_or(match &*self.architecture {
            "arm64" => "v8",
            "arm" => "v7",
            _ => "v1",
        });
        let version = variant.strip_prefix('v')?;
        let (major, minor) = version.split_once('.').unwrap_or((version, "0"));
        Some(u32::from_be_bytes([0, 0, major.parse().ok()?, minor.parse().ok()?]))
    }
}

impl FromStr for Platform {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let is_variant = |part: &str| matches!(part.as_bytes(), [b'v', b'0'..=b'9', ..]);
        match text.split('/').collect::<Vec<_>>()[..] {
            ref parts if parts.contains(&"") => None,
            [architecture] => Some(Self::new("linux", architecture, None)),
            [architecture, variant] if is_variant(variant) => {
                Some(Self::new("linux", architecture, Some(variant)))
            }
            [os, architecture] => Some(Self::new(os, architecture, None)),
            [os, architecture, variant] => Some(Self::new(os, architecture, Some(variant))),
            _ => None,
        }
        .ok_or_else(|| refuse("write it as OS/ARCHITECTURE[/VARIANT], such as linux/arm64"))
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os.escape_debug(), self.architecture.escape_debug())?;
        let mut variant = self.variant.iter().filter(|variant| !variant.is_empty());
        variant.try_for_each(|variant| write!(f, "/{}", variant.escape_debug()))
    }
}
