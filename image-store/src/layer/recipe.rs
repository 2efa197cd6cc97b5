//! The recipe of a layer: all that is needed, beside its blob, to give back its tar exactly.
//!
//! It is a zstd stream of a signature and records, with little-endian numbers. `BYTES`, a 32-bit
//! length and that many bytes stand for themselves. `FILE`, a block and a count of 32 bits each, and
//! that many 64-bit offsets and lengths stand for those pieces of the blob, from that block on.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use plyfs_erofs::BLOCK_SIZE;

use super::limits;
use super::sparse::Layout;
use super::tar_reader::Source;
use crate::error::refuse;

const SIGNATURE: &[u8; 13] = b"plyfs recipe ";
const VERSION: u8 = b'1';
const BYTES: u8 = 0;
const FILE: u8 = 1;
const COMPRESSION_LEVEL: i32 = 1;

pub(super) struct Writer<'a>(BufWriter<zstd::Encoder<'static, &'a File>>);

impl<'a> Writer<'a> {
    pub(super) fn new(file: &'a File) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(file, COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        encoder.write_all(SIGNATURE)?;
        encoder.write_all(&[VERSION])?;
        Ok(Self(BufWriter::new(encoder)))
    }

    pub(super) fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.0.write_all(&[BYTES])?;
        self.0.write_all(&(bytes.len() as u32).to_le_bytes())?;
        self.0.write_all(bytes)
    }

    pub(super) fn file(&mut self, block: u32, pieces: &[(u64, u64)]) -> io::Result<()> {
        self.0.write_all(&[FILE])?;
        self.0.write_all([block, pieces.len() as u32].map(u32::to_le_bytes).as_flattened())?;
        let mut numbers =
            pieces.iter().map(|&(offset, length)| [offset, length].map(u64::to_le_bytes));
        numbers.try_for_each(|pair| self.0.write_all(pair.as_flattened()))
    }

    pub(super) fn finish(self) -> io::Result<()> {
        self.0.into_inner()?.finish().map(drop)
    }
}

enum Record {
    /// They come next in the stream.
    Bytes(u64),
    File(u32, Vec<(u64, u64)>),
}

pub(super) struct Reader<'a> {
    stream: BufReader<zstd::Decoder<'static, BufReader<&'a File>>>,
    /// What is left of the current `BYTES` record.
    unread: u64,
}

impl<'a> Reader<'a> {
    pub(super) fn new(mut file: &'a File) -> io::Result<Self> {
        file.rewind()?;
        let mut reader = Self { stream: BufReader::new(zstd::Decoder::new(file)?), unread: 0 };
        if reader.take()? != *SIGNATURE {
            return Err(damaged());
        }
        match reader.take()? {
            [VERSION] => Ok(reader),
            [b'2'..=b'9'] => {
                reader.finish().and(Err(refuse("a newer plyfs stored the layer; use that one")))
            }
            _ => Err(damaged()),
        }
    }

    /// Nothing read so far can be trusted without this, since the checksum comes last.
    pub(super) fn finish(mut self) -> io::Result<()> {
        io::copy(&mut self.stream, &mut io::sink()).map(drop).map_err(or_damaged)
    }

    fn record(&mut self) -> io::Result<Option<Record>> {
        let mut tag = [0];
        if self.stream.read(&mut tag).map_err(or_damaged)? == 0 {
            return Ok(None);
        }
        let number = u32::from_le_bytes(self.take()?);
        match tag {
            [BYTES] => Ok(Some(Record::Bytes(number.into()))),
            [FILE] => {
                let count = u32::from_le_bytes(self.take()?);
                limits::SPARSE_PIECES.check(count.into()).map_err(or_damaged)?;
                let mut piece =
                    || Ok((u64::from_le_bytes(self.take()?), u64::from_le_bytes(self.take()?)));
                Ok(Some(Record::File(
                    number,
                    (0..count).map(|_| piece()).collect::<io::Result<_>>()?,
                )))
            }
            _ => Err(damaged()),
        }
    }

    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map_err(or_damaged)?;
        Ok(bytes)
    }
}

impl Source for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            if self.unread == 0 {
                match self.record()? {
                    Some(Record::Bytes(length)) => self.unread = length,
                    Some(Record::File(..)) => return Err(damaged()),
                    None => break,
                }
            }
            let length = self.unread.min((buffer.len() - filled) as u64) as usize;
            self.stream.read_exact(&mut buffer[filled..][..length]).map_err(or_damaged)?;
            (filled, self.unread) = (filled + length, self.unread - length as u64);
        }
        Ok(filled)
    }

    fn file(&mut self, layout: &Layout) -> io::Result<u32> {
        match (self.unread, self.record()?) {
            (0, Some(Record::File(block, pieces))) if pieces == layout.pieces => Ok(block),
            _ => Err(damaged()),
        }
    }
}

/// Writes the tar that a layer was made from. The caller checks its digest.
pub(crate) fn rebuild(blob: &File, recipe: &File, out: &mut dyn Write) -> io::Result<()> {
    const CHUNK: u64 = 1 << 18;
    let (mut reader, mut buffer) = (Reader::new(recipe)?, vec![0; CHUNK as usize]);
    while let Some(record) = reader.record()? {
        let (block, pieces) = match record {
            Record::File(block, pieces) => (block, pieces),
            Record::Bytes(length) => {
                for done in (0..length).step_by(CHUNK as usize) {
                    let chunk = &mut buffer[..(length - done).min(CHUNK) as usize];
                    reader.stream.read_exact(chunk).map_err(or_damaged)?;
                    out.write_all(chunk)?;
                }
                continue;
            }
        };
        for (offset, length) in pieces {
            limits::UNPACKED.check(offset.saturating_add(length)).map_err(or_damaged)?;
            let start = u64::from(block) * BLOCK_SIZE + offset;
            for done in (0..length).step_by(CHUNK as usize) {
                let chunk = &mut buffer[..(length - done).min(CHUNK) as usize];
                blob.read_exact_at(chunk, start + done).map_err(or_damaged)?;
                out.write_all(chunk)?;
            }
        }
    }
    Ok(())
}

/// An error that is not the system's is about what the file holds.
fn or_damaged(error: io::Error) -> io::Error {
    if error.raw_os_error().is_none() { damaged() } else { error }
}

fn damaged() -> io::Error {
    refuse("the stored layer is damaged; import it again")
}
