//! SHA-256 digests, and streams that compute or check them.

use std::fmt;
use std::io::{self, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::error::refuse;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Digest([u8; 32]);

impl Digest {
    pub(crate) fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    #[cfg(feature = "registry")]
    pub(crate) fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    #[cfg(feature = "registry")]
    pub(crate) fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub(crate) fn from_hex(hex: &str) -> Option<Self> {
        Some(Self(base16ct::lower::decode(hex, &mut [0; 32]).ok()?.try_into().ok()?))
    }

    /// What a file of a store or an archive is named by.
    pub(crate) fn in_name(path: &Path) -> Option<Self> {
        Self::from_hex(path.file_stem()?.to_str()?)
    }

    pub(crate) fn hex(&self) -> String {
        base16ct::lower::encode_string(&self.0)
    }

    /// The chain IDs of the first 0, 1, 2... of `diff_ids`. That of no layer is all zeros.
    pub(crate) fn chains(diff_ids: &[Self]) -> Vec<Self> {
        let mut chains = vec![Self::default()];
        for (below, &id) in diff_ids.iter().enumerate() {
            chains.push(if below == 0 { id } else { Self::of(format!("{} {id}", chains[below])) });
        }
        chains
    }

    /// The digest of this one and `more`.
    pub(crate) fn then(self, more: impl AsRef<[u8]>) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(more).finalize().into())
    }

    pub(crate) fn expect(self, expected: Self, what: &str) -> io::Result<()> {
        match self == expected {
            true => Ok(()),
            false => Err(refuse(format_args!("wrong {what}: expected {expected}, found {self}"))),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl TryFrom<String> for Digest {
    type Error = io::Error;

    fn try_from(text: String) -> io::Result<Self> {
        (text.strip_prefix("sha256:").and_then(Self::from_hex))
            .ok_or_else(|| refuse(format_args!("{text:?} is not a SHA-256 digest")))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

/// Passes on what is written to it.
pub(crate) struct Hashing<W> {
    pub(crate) inner: W,
    hash: Sha256,
    size: u64,
}

impl<W> Hashing<W> {
    pub(crate) fn new(inner: W) -> Self {
        Self { inner, hash: Sha256::new(), size: 0 }
    }

    /// The digest and the size so far.
    pub(crate) fn result(&self) -> (Digest, u64) {
        (Digest(self.hash.clone().finalize().into()), self.size)
    }

    #[cfg(feature = "registry")]
    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    fn note(&mut self, bytes: &[u8]) -> usize {
        self.hash.update(bytes);
        self.size += bytes.len() as u64;
        bytes.len()
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        Ok(self.note(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// A blob that fails in place of ending, unless it has the promised size and digest.
pub(crate) struct Verified<R> {
    stream: Hashing<R>,
    digest: Digest,
    size: u64,
}

impl<R> Verified<R> {
    pub(crate) fn new(stream: R, digest: Digest, size: u64) -> Self {
        Self { stream: Hashing::new(stream), digest, size }
    }
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.inner.read(buffer)?;
        self.stream.note(&buffer[..count]);
        let (seen, size) = (self.stream.size, self.size);
        if seen > size {
            return Err(refuse(format_args!("the blob is longer than its stated {size} bytes")));
        }
        if count == 0 && !buffer.is_empty() {
            if seen < size {
                return Err(refuse(format_args!("the blob is truncated: {seen} of {size} bytes")));
            }
            self.stream.result().0.expect(self.digest, "digest")?;
        }
        Ok(count)
    }
}
