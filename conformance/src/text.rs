//! Bytes as one word, in scripts and in transcripts: `\xNN` is a byte, `{text*N}` a repetition
//! and `''` the empty word.

use std::fmt::Write;

use anyhow::{Context, Result};

const SHORTEST_RUN: usize = 8;
const LONGEST_CONTENT: usize = 96;

/// The bytes that a script's word stands for.
pub(crate) fn decode(word: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut rest = if word == "''" { "" } else { word };
    while let Some(at) = rest.find(['\\', '{']) {
        bytes.extend_from_slice(&rest.as_bytes()[..at]);
        rest = &rest[at..];
        if let Some(group) = rest.strip_prefix('{') {
            let (group, after) = group.split_once('}').context("`{` without `}`")?;
            let (text, count) = group.rsplit_once('*').context("write {text*count}")?;
            bytes.extend(decode(text)?.repeat(count.parse()?));
            rest = after;
        } else {
            let digits = rest.strip_prefix("\\x").and_then(|hex| hex.get(..2));
            bytes.push(u8::from_str_radix(digits.context("write \\xNN")?, 16)?);
            rest = &rest[4..];
        }
    }
    bytes.extend_from_slice(rest.as_bytes());
    Ok(bytes)
}

/// `bytes` as a word without spaces, which [`decode`] reads back.
pub(crate) fn encode(bytes: &[u8]) -> String {
    if bytes.is_empty() {
        return "''".into();
    }
    let mut word = String::new();
    for run in bytes.chunk_by(|a, b| a == b) {
        if run.len() >= SHORTEST_RUN {
            word.push('{');
            push_byte(&mut word, run[0]);
            let _ = write!(word, "*{}}}", run.len());
        } else {
            run.iter().for_each(|&byte| push_byte(&mut word, byte));
        }
    }
    word
}

fn push_byte(word: &mut String, byte: u8) {
    if byte.is_ascii_graphic() && !b"\\{}';".contains(&byte) {
        word.push(char::from(byte));
    } else {
        let _ = write!(word, "\\x{byte:02x}");
    }
}

/// File contents as a word: themselves where that is short, else their length and hash.
pub(crate) fn summarize(bytes: &[u8]) -> String {
    // Each run of one byte takes a character at least.
    let few_runs = bytes.chunk_by(|a, b| a == b).nth(LONGEST_CONTENT).is_none();
    if let Some(word) = few_runs.then(|| encode(bytes)).filter(|w| w.len() <= LONGEST_CONTENT) {
        return word;
    }
    // FNV-1a, because a recorded transcript must mean the same to every build.
    let hash = bytes.iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{}-bytes#{hash:016x}", bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_a_round_trip() {
        let every_byte: Vec<u8> = (0..=255).collect();
        for bytes in [&b""[..], b"''", b"a b", &[b'*'; 300], &every_byte] {
            assert_eq!(decode(&encode(bytes)).unwrap(), bytes);
        }
    }

    #[test]
    fn malformed_words_are_refused() {
        for word in ["{a*3", "{a}", "{a*b}", "\\x1", "\\n"] {
            assert!(decode(word).is_err(), "{word}");
        }
    }
}
