//! The name by which a guest mounts the device.

use std::str::FromStr;
use std::{fmt, io};

const LONGEST: usize = 36;

/// A name of 1 to 36 bytes.
#[derive(Clone, Debug)]
pub struct Tag(String);

impl Tag {
    /// `virtio_fs_config`
    pub(super) fn config_space(&self) -> Vec<u8> {
        let mut config = self.0.as_bytes().to_vec();
        config.resize(LONGEST, 0);
        // The number of request queues, for a VMM that has no setting of its own.
        config.extend(1u32.to_le_bytes());
        config
    }
}

impl FromStr for Tag {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        match text.len() {
            1..=LONGEST => Ok(Self(text.into())),
            _ => Err(io::Error::other(format!("a tag has 1 to {LONGEST} bytes"))),
        }
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
