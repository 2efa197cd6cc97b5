//! A layer's list of chunks, which a mount reads in place of its table, and getting them from a blob.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::error::{Context, refuse};
use crate::layer::table::Chunk;
use crate::oci::Digest;
use crate::source::decompress;

const SIGNATURE: &[u8] = b"plyfs chunks 1\n";
const DIGEST: usize = 32;
const RECORD: usize = 5 * 8 + DIGEST;

/// It ends with its own digest, since a chunk that got lost would read as zeros.
pub(super) fn encode(chunks: &[Chunk]) -> Vec<u8> {
    let mut bytes = Vec::from(SIGNATURE);
    for &Chunk { at, size, start, end, inner, digest } in chunks {
        bytes.extend([at, size, start, end, inner].map(u64::to_le_bytes).as_flattened());
        bytes.extend(digest.bytes());
    }
    bytes.extend(*Digest::of(&bytes).bytes());
    bytes
}

pub(super) fn read(path: &Path) -> io::Result<Vec<Chunk>> {
    let bytes = fs::read(path).at(path)?;
    let sound =
        bytes.split_last_chunk().filter(|(rest, digest)| Digest::of(rest).bytes() == *digest);
    let records = sound.and_then(|(rest, _)| rest.strip_prefix(SIGNATURE)).ok_or_else(|| {
        refuse(format_args!("{path:?} is damaged or from a newer plyfs; pull the image again"))
    })?;
    let decode = |record: &[u8; RECORD]| {
        let (numbers, digest) = record.split_last_chunk::<DIGEST>()?;
        let numbers: [_; 5] = numbers.as_chunks().0.try_into().ok()?;
        let [at, size, start, end, inner] = numbers.map(u64::from_le_bytes);
        Some(Chunk { at, size, start, end, inner, digest: Digest::from_bytes(*digest) })
    };
    Ok(records.as_chunks().0.iter().filter_map(decode).collect())
}

/// Unpacks `group`, which is chunks that share their compressed bytes, and gives each to `take` once
/// it has passed its check. Returns what follows them, or `None` if one did not pass.
pub(super) fn unpack<'a>(
    blob: &'a File,
    group: &[Chunk],
    mut take: impl FnMut(&Chunk, &[u8]) -> io::Result<()>,
) -> io::Result<Option<Box<dyn Read + 'a>>> {
    let part = Part(blob, group[0].start..group[0].end);
    let Some(mut stream) = unless_malformed(decompress(part))? else { return Ok(None) };
    let (mut bytes, mut passed) = (Vec::new(), 0);
    for chunk in group {
        bytes.clear();
        let read = io::copy(&mut stream.by_ref().take(chunk.inner - passed), &mut io::sink())
            .and_then(|_| stream.by_ref().take(chunk.size).read_to_end(&mut bytes));
        if unless_malformed(read)? != Some(chunk.size as usize)
            || Digest::of(&bytes) != chunk.digest
        {
            return Ok(None);
        }
        take(chunk, &bytes)?;
        passed = chunk.inner + chunk.size;
    }
    Ok(Some(stream))
}

/// An error that is not the system's is about what the blob holds.
pub(super) fn unless_malformed<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error) if error.raw_os_error().is_none() => Ok(None),
        read => read.map(Some),
    }
}

struct Part<'a>(&'a File, Range<u64>);

impl Read for Part<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (self.1.end - self.1.start).min(buffer.len() as u64) as usize;
        let count = self.0.read_at(&mut buffer[..length], self.1.start)?;
        self.1.start += count as u64;
        Ok(count)
    }
}
