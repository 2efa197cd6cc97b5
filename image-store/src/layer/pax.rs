//! PAX records. Each states its own length, so a value may hold any bytes.

use std::io;
use std::str::FromStr;

use plyfs_layer_index::Timestamp;

use crate::error::refuse;

pub(super) const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";
const BILLION: i128 = 1_000_000_000;

#[derive(Default)]
pub(super) struct Records(pub(super) Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    pub(super) fn extend(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while bytes.first().is_some_and(|&byte| byte != 0) {
            let record = take_record(&mut bytes);
            self.0.push(record.ok_or_else(|| refuse("it has a malformed PAX record"))?);
        }
        Ok(())
    }

    /// The last value of `key`. An empty one unsets it.
    pub(super) fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.0.iter().rfind(|(other, _)| other == key.as_bytes())?;
        (!value.is_empty()).then_some(value)
    }

    pub(super) fn number<T: FromStr>(&self, key: &str) -> io::Result<Option<T>> {
        self.get(key).map(decimal).transpose()
    }

    pub(super) fn time(&self, key: &str) -> io::Result<Option<Timestamp>> {
        let parse = |value| parse_time(value).ok_or_else(|| bad_number(value));
        self.get(key).map(parse).transpose()
    }
}

pub(super) fn decimal<T: FromStr>(value: &[u8]) -> io::Result<T> {
    str::from_utf8(value).ok().and_then(|text| text.parse().ok()).ok_or_else(|| bad_number(value))
}

/// A record with its length, which counts its own digits.
pub(super) fn encode(key: &[u8], value: &[u8]) -> Vec<u8> {
    let rest = key.len() + value.len() + " =\n".len();
    let digits = |length: usize| length.ilog10() as usize + 1;
    let length = rest + digits(rest + digits(rest));
    [format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat()
}

pub(super) fn format_time(time: Timestamp) -> String {
    let total = i128::from(time.seconds) * BILLION + i128::from(time.nanoseconds);
    let sign = if total < 0 { "-" } else { "" };
    format!("{sign}{}.{:09}", total.abs() / BILLION, total.abs() % BILLION)
}

fn take_record(bytes: &mut &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let space = bytes.iter().position(|&byte| byte == b' ')?;
    let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space]).ok()?)?;
    let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = record.iter().position(|&byte| byte == b'=')?;
    *bytes = rest;
    Some((record[..equals].into(), record[equals + 1..].into()))
}

fn parse_time(value: &[u8]) -> Option<Timestamp> {
    let text = str::from_utf8(value).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    fraction.bytes().all(|digit| digit.is_ascii_digit()).then_some(())?;
    let fraction: i128 = format!("{fraction:0<9.9}").parse().ok()?;
    let fraction = if whole.starts_with('-') { -fraction } else { fraction };
    let total = i128::from(whole.parse::<i64>().ok()?) * BILLION + fraction;
    let (seconds, nanoseconds) = (total.div_euclid(BILLION), total.rem_euclid(BILLION) as u32);
    Some(Timestamp { seconds: seconds.try_into().ok()?, nanoseconds })
}

fn bad_number(value: &[u8]) -> io::Error {
    let shown = value[..value.len().min(64)].escape_ascii();
    refuse(format_args!("it has the bad number \"{shown}\""))
}
