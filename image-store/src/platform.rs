//! The system and the processor that an image is for.

use std::str::FromStr;
use std::{env, fmt, io};

use serde::{Deserialize, Serialize};

use crate::error::refuse;

/// Written as `linux/arm64`, `linux/arm/v7` or just `arm64`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    pub(crate) os: String,
    pub(crate) architecture: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    variant: Option<String>,
}

impl Platform {
    /// Always Linux: a Mac runs images in a VM.
    pub(crate) fn native() -> Self {
        Self { os: "linux".into(), architecture: oci_name(env::consts::ARCH).into(), variant: None }
    }

    /// How well `offered` serves; lower is better.
    pub(crate) fn distance(&self, offered: &Self) -> Option<u8> {
        if self.os != offered.os || self.architecture != oci_name(&offered.architecture) {
            return None;
        }
        match (self.level() == offered.level(), &self.variant, &offered.variant) {
            (true, ..) => Some(0),
            (false, Some(_), Some(_)) => None,
            _ => Some(1),
        }
    }

    fn level(&self) -> &str {
        match (self.variant.as_deref(), oci_name(&self.architecture)) {
            (Some(variant), _) if !variant.is_empty() => variant,
            (_, "arm64") => "v8",
            (_, "arm") => "v7",
            _ => "v1",
        }
    }
}

fn oci_name(architecture: &str) -> &str {
    match architecture {
        "x86_64" | "x86-64" => "amd64",
        "aarch64" => "arm64",
        "x86" | "i386" => "386",
        "powerpc64" if cfg!(target_endian = "little") => "ppc64le",
        "powerpc64" => "ppc64",
        "loongarch64" => "loong64",
        other => other,
    }
}

impl FromStr for Platform {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let (os, architecture, variant) = match text.split('/').collect::<Vec<_>>()[..] {
            ref parts if parts.contains(&"") => None,
            [architecture] => Some(("linux", architecture, None)),
            [os, architecture] => Some((os, architecture, None)),
            [os, architecture, variant] => Some((os, architecture, Some(variant.into()))),
            _ => None,
        }
        .ok_or_else(|| refuse("write it as OS/ARCHITECTURE[/VARIANT], such as linux/arm64"))?;
        Ok(Self { os: os.into(), architecture: oci_name(architecture).into(), variant })
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os.escape_debug(), self.architecture.escape_debug())?;
        self.variant.iter().try_for_each(|variant| write!(f, "/{}", variant.escape_debug()))
    }
}
