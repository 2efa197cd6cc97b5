//! A file's contents as `git diff --binary` writes them.

use std::io::{self, Write};

use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line starts with one of these, for the 1 to 52 bytes that it holds.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// What git calls a file of `size` bytes, which `write` gives.
pub(super) fn object_id(
    size: u64,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<String> {
    let mut hash = Sha1::new_with_prefix(format!("blob {size}\0"));
    write(&mut hash)?;
    Ok(format!("{:x}", hash.finalize()))
}

/// Adds a hunk that holds the whole of such a file.
pub(super) fn write_literal(
    out: &mut Vec<u8>,
    size: u64,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut zlib = ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    write(&mut zlib)?;
    writeln!(out, "literal {size}")?;
    for line in zlib.finish()?.chunks(LENGTHS.len()) {
        out.push(LENGTHS[line.len() - 1]);
        for group in line.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let number = u32::from_be_bytes(padded);
            out.extend([4, 3, 2, 1, 0].map(|at| DIGITS[(number / 85_u32.pow(at) % 85) as usize]));
        }
        out.push(b'\n');
    }
    writeln!(out)
}
