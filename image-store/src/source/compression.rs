//! Telling how a stream is compressed from its first bytes, since media types often lie.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use lzma_rust2::{LzipReader, LzmaReader, XzReader};

use crate::error::refuse;
use crate::layer::{BLOCK, is_tar_header};

/// What `zstd --long=31` asks for. Only as much of a window as is filled takes memory.
const LARGEST_WINDOW_LOG: u32 = 31;
const LARGEST_WINDOW_KIB: u32 = 1 << (LARGEST_WINDOW_LOG - 10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
    Bzip2,
    Xz,
    Lzip,
    Lzma,
}

impl Compression {
    /// `start` is the first [`BLOCK`] of a stream.
    pub(super) fn of(start: &[u8]) -> io::Result<Self> {
        let unknown = |name, program| {
            Err(refuse(format_args!(
                "it is compressed with {name}, which plyfs does not read; run `{program}` on it first"
            )))
        };
        match start {
            // A tar starts with a name, which may be anything.
            _ if is_tar_header(start) => Ok(Self::None),
            [0x1f, 0x8b, 8, ..] => Ok(Self::Gzip),
            // A frame, or one to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Ok(Self::Bzip2),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Ok(Self::Xz),
            [b'L', b'Z', b'I', b'P', ..] => Ok(Self::Lzip),
            [0x5d, 0, 0, ..] => Ok(Self::Lzma),
            [0x1f, 0x9d, ..] => unknown("compress", "gzip -d"),
            [0x89, b'L', b'Z', b'O', ..] => unknown("lzop", "lzop -d"),
            [0x04, 0x22, 0x4d, 0x18, ..] => unknown("lz4", "lz4 -d"),
            _ => Ok(Self::None),
        }
    }
}

pub(crate) fn decompress<'a>(mut stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    stream.by_ref().take(BLOCK as u64).read_to_end(&mut start)?;
    let compression = Compression::of(&start)?;
    let stream = BufReader::with_capacity(1 << 16, Cursor::new(start).chain(stream));
    Ok(match compression {
        Compression::None => Box::new(stream),
        Compression::Gzip => members(stream, |it| Ok(GzDecoder::new(it)), GzDecoder::into_inner)?,
        Compression::Zstd => members(stream, zstd_frame, zstd::Decoder::finish)?,
        Compression::Bzip2 => members(stream, |it| Ok(BzDecoder::new(it)), BzDecoder::into_inner)?,
        Compression::Xz => Box::new(XzReader::new_mem_limit(stream, true, LARGEST_WINDOW_KIB)),
        Compression::Lzip => Box::new(LzipReader::new(stream)),
        Compression::Lzma => Box::new(LzmaReader::new_mem_limit(stream, LARGEST_WINDOW_KIB, None)?),
    })
}

fn zstd_frame<R: BufRead>(stream: R) -> io::Result<zstd::Decoder<'static, R>> {
    let mut decoder = zstd::Decoder::with_buffer(stream)?.single_frame();
    decoder.window_log_max(LARGEST_WINDOW_LOG)?;
    Ok(decoder)
}

/// Compressed streams back to back, and the zeros with which some writers fill their last block.
struct Members<R, D> {
    current: Option<D>,
    open: fn(R) -> io::Result<D>,
    close: fn(D) -> R,
}

fn members<'a, R: BufRead + 'a, D: Read + 'a>(
    stream: R,
    open: fn(R) -> io::Result<D>,
    close: fn(D) -> R,
) -> io::Result<Box<dyn Read + 'a>> {
    Ok(Box::new(Members { current: Some(open(stream)?), open, close }))
}

impl<R: BufRead, D: Read> Read for Members<R, D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.current {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            if let Some(mut rest) = self.current.take().map(self.close)
                && has_more_than_zeros(&mut rest)?
            {
                self.current = Some((self.open)(rest)?);
            }
        }
        Ok(0)
    }
}

/// Passes over the zeros.
fn has_more_than_zeros(stream: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let bytes = match stream.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            bytes => bytes?,
        };
        match bytes.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!bytes.is_empty()),
            zeros => stream.consume(zeros),
        }
    }
}
