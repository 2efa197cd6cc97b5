//! The fields of one tar header. Writers bend the format, so this takes what Go's reader takes.

use std::io;
use std::ops::Range;

use crate::error::refuse;

pub(crate) const BLOCK: usize = 512;

pub(super) const MODE: Range<usize> = 100..108;
pub(super) const UID: Range<usize> = 108..116;
pub(super) const GID: Range<usize> = 116..124;
pub(super) const SIZE: Range<usize> = 124..136;
pub(super) const MTIME: Range<usize> = 136..148;
pub(super) const MAJOR: Range<usize> = 329..337;
pub(super) const MINOR: Range<usize> = 337..345;
const CHECKSUM: Range<usize> = 148..156;

pub(super) struct Header(pub(super) [u8; BLOCK]);

pub(crate) fn is_tar_header(bytes: &[u8]) -> bool {
    bytes.try_into().is_ok_and(|block| Header(block).is_sound())
}

impl Header {
    pub(super) fn is_sound(&self) -> bool {
        let mut bytes = self.0;
        bytes[CHECKSUM].fill(b' ');
        let unsigned = || bytes.iter().map(|&byte| i32::from(byte)).sum::<i32>();
        let signed = || bytes.iter().map(|&byte| i32::from(byte as i8)).sum::<i32>();
        self.number(CHECKSUM).is_ok_and(|sum: i32| sum == unsigned() || sum == signed())
    }

    pub(super) fn kind(&self) -> u8 {
        self.0[156]
    }

    pub(super) fn path(&self) -> Vec<u8> {
        let prefix_end = if &self.0[508..] == b"tar\0" { 476 } else { 500 };
        let (name, prefix) = (until_nul(&self.0[..100]), until_nul(&self.0[345..prefix_end]));
        let has_prefix = match &self.0[257..263] {
            b"ustar\0" => true,
            // GNU tar keeps two times there, but Go before 1.8 wrote a prefix over them.
            b"ustar " => {
                let is_time = |field| self.number::<i128>(field).is_ok();
                prefix.is_ascii() && !(is_time(345..357) && is_time(357..369))
            }
            _ => false,
        };
        if has_prefix && !prefix.is_empty() { [prefix, b"/", name].concat() } else { name.into() }
    }

    pub(super) fn link(&self) -> &[u8] {
        until_nul(&self.0[157..257])
    }

    pub(super) fn number<T: TryFrom<i128>>(&self, field: Range<usize>) -> io::Result<T> {
        number(&self.0[field])
    }
}

/// Octal, or two's complement after a set first bit.
pub(super) fn number<T: TryFrom<i128>>(field: &[u8]) -> io::Result<T> {
    let value = match field {
        [first, rest @ ..] if first & 0x80 != 0 => {
            let top = i128::from((first << 1) as i8 >> 1);
            Some(rest.iter().fold(top, |value, &byte| value << 8 | i128::from(byte)))
        }
        _ => str::from_utf8(field).ok().and_then(|text| match text.trim_matches([' ', '\0']) {
            "" => Some(0),
            digits => {
                u64::from_str_radix(digits.split('\0').next()?.trim(), 8).ok().map(Into::into)
            }
        }),
    };
    let value = value.and_then(|value| value.try_into().ok());
    value.ok_or_else(|| {
        refuse(format_args!("its header has the bad number \"{}\"", field.escape_ascii()))
    })
}

pub(super) fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}
