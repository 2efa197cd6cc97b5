//! Telling how a stream is compressed from its first bytes, since media types often lie.

use std::io::{self, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;

use crate::error::refuse;

pub(super) const MAGIC_BYTES: usize = 10;

#[derive(PartialEq, Eq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub(super) fn of(start: &[u8]) -> io::Result<Self> {
        let unknown =
            |name| refuse(format_args!("plyfs reads gzip and zstd; decompress this {name} first"));
        match start {
            [0x1f, 0x8b, 8, ..] => Ok(Self::Gzip),
            // A frame, or one to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Err(unknown("xz")),
            [b'B', b'Z', b'h', _, rest @ ..] if rest == b"1AY&SY" => Err(unknown("bzip2")),
            _ => Ok(Self::None),
        }
    }
}

pub(crate) fn decompress<'a>(mut stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    stream.by_ref().take(MAGIC_BYTES as u64).read_to_end(&mut start)?;
    let compression = Compression::of(&start)?;
    let stream = BufReader::with_capacity(1 << 16, Cursor::new(start).chain(stream));
    Ok(match compression {
        Compression::None => Box::new(stream),
        Compression::Gzip => Box::new(MultiGzDecoder::new(stream)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(stream)?),
    })
}
