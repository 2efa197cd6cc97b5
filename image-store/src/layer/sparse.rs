//! Which parts of a file a tar entry holds: all of it, or those in one of GNU tar's sparse maps.

use std::io;

use super::header::{self, BLOCK, Header};
use super::limits;
use super::pax::{Records, decimal};
use super::tar_reader::{Source, read_exactly};
use crate::error::refuse;

/// The pieces come in order, and the tar holds them back to back.
pub(super) struct Layout {
    pub(super) size: u64,
    /// Offsets and lengths.
    pub(super) pieces: Vec<(u64, u64)>,
}

impl Layout {
    /// Reads what there is of the map after the header. The entry has `stored` bytes.
    pub(super) fn read(
        source: &mut dyn Source,
        header: &Header,
        pax: &Records,
        mut stored: u64,
    ) -> io::Result<Self> {
        let real_size = pax.number("GNU.sparse.realsize")?.or(pax.number("GNU.sparse.size")?);
        let (size, numbers) = match real_size {
            _ if header.kind() == b'S' => {
                (header.number(483..495)?, map_in_headers(source, header)?)
            }
            None => (stored, vec![0, stored]),
            Some(size) if pax.get("GNU.sparse.major") == Some(b"1") => {
                (size, map_in_data(source, &mut stored)?)
            }
            Some(size) => (size, map_in_records(pax)?),
        };
        limits::UNPACKED.check(size)?;
        let pieces: Vec<_> = numbers.chunks_exact(2).map(|pair| (pair[0], pair[1])).collect();
        let end = pieces.iter().try_fold(0, |end, &(offset, length)| {
            offset.checked_add(length).filter(|&next| offset >= end && next <= size)
        });
        if end.is_none() || pieces.iter().map(|(_, length)| length).sum::<u64>() != stored {
            return Err(refuse("its sparse map does not fit its size"));
        }
        Ok(Self { size, pieces })
    }
}

fn map_in_headers(source: &mut dyn Source, header: &Header) -> io::Result<Vec<u64>> {
    let (mut numbers, mut block, mut fields) = (Vec::new(), header.0, 386..482);
    for blocks in 1.. {
        for field in block[fields.clone()].chunks(12).take_while(|field| field[0] != 0) {
            numbers.push(header::number(field)?);
        }
        if block[fields.end] == 0 {
            break;
        }
        limits::SPARSE_PIECES.check(blocks * 21)?;
        read_exactly(source, &mut block)?;
        fields = 0..504;
    }
    Ok(numbers)
}

fn map_in_records(pax: &Records) -> io::Result<Vec<u64>> {
    if let Some(map) = pax.get("GNU.sparse.map") {
        return map.split(|&byte| byte == b',').map(decimal).collect();
    }
    let is_part = |key: &[u8]| key == b"GNU.sparse.offset" || key == b"GNU.sparse.numbytes";
    pax.0.iter().filter(|(key, _)| is_part(key)).map(|(_, value)| decimal(value)).collect()
}

/// Lines of digits, of which the first counts the pieces, padded to whole blocks.
fn map_in_data(source: &mut dyn Source, stored: &mut u64) -> io::Result<Vec<u64>> {
    const LONGEST_LINE: usize = 32;
    let (mut numbers, mut line, mut block) = (Vec::<u64>::new(), Vec::new(), [0; BLOCK]);
    loop {
        let rest = stored.checked_sub(BLOCK as u64);
        *stored = rest.ok_or_else(|| refuse("its sparse map has no end"))?;
        read_exactly(source, &mut block)?;
        for byte in block {
            if byte != b'\n' && line.len() < LONGEST_LINE {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&std::mem::take(&mut line))?);
            limits::SPARSE_PIECES.check(numbers[0])?;
            if numbers.len() as u64 > 2 * numbers[0] {
                return Ok(numbers.split_off(1));
            }
        }
    }
}
