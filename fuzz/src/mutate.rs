//! Damaging a sound input in a few places.

use std::ops::Range;

use fastrand::Rng;

/// What formats give a meaning to, and the edges of binary numbers.
#[rustfmt::skip]
const PATCHES: &[&[u8]] = &[
    &[0; 8], &[0xff; 8], &[0xff, 0xff, 0xff, 0x7f], &[0x80], b"\0", b"\n", b" ", b"-", b"+", b".",
    b",", b":", b"=", b"\\", b"\"", b"%", b"@", b"/", b"..", b"/../", b".wh.", b"\x1b",
    "\u{e9}".as_bytes(), "\u{1f600}".as_bytes(), b"77777777777", b"9999999999",
];

/// What takes the place of a whole word or number.
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "", "0", "1", "-1", "255", "65536", "2147483648", "4294967294", "4294967295", "4294967296",
    "9223372036854775807", "-9223372036854775808", "18446744073709551615", "18446744073709551616",
    "1e999", "nan", "..", "null", "true", "[]", "{}",
];

pub(crate) struct Samples {
    /// Each with the places of its bytes other than zero, since many formats are mostly padding.
    sound: Vec<(Vec<u8>, Vec<usize>)>,
    may_shift: bool,
}

impl Samples {
    pub(crate) fn new(sound: &[impl AsRef<[u8]>], may_shift: bool) -> Self {
        let used = |bytes: &[u8]| (0..bytes.len()).filter(|&at| bytes[at] != 0).collect();
        let sound = sound.iter().map(AsRef::as_ref).map(|bytes| (bytes.into(), used(bytes)));
        Self { sound: sound.collect(), may_shift }
    }

    pub(crate) fn sound(&self) -> impl Iterator<Item = &[u8]> {
        self.sound.iter().map(|(bytes, _)| &bytes[..])
    }

    pub(crate) fn mutant(&self, seed: u64) -> Vec<u8> {
        let random = &mut Rng::with_seed(seed);
        let (sound, used) = pick(&self.sound, random);
        let mut bytes = sound.clone();
        for _ in 0..*pick(&[1, 1, 1, 2, 2, 3, 4, 12], random) {
            let at = (pick(used, random) + random.usize(..4)).min(bytes.len().saturating_sub(1));
            let patch = self.patch(bytes.get(at), random);
            let up_to = |length: usize| at..bytes.len().min(at + length);
            let (gone, new) = match random.usize(..if self.may_shift { 6 } else { 1 }) {
                0 => (up_to(patch.len()), patch[..up_to(patch.len()).len()].into()),
                1 => (at..at, patch),
                2 => (at..at, patch.repeat(random.usize(2..40))),
                3 => (up_to(random.usize(1..12)), Vec::new()),
                _ => (word_at(&bytes, at), pick(WORDS, random).as_bytes().into()),
            };
            bytes.splice(gone, new);
        }
        if random.usize(..20) == 0 {
            bytes.truncate(random.usize(..=bytes.len()));
        }
        bytes
    }

    fn patch(&self, old: Option<&u8>, random: &mut Rng) -> Vec<u8> {
        match random.usize(..4) {
            0 => vec![old.unwrap_or(&0) ^ 1 << random.u8(..8)],
            1 => vec![random.u8(..)],
            2 => {
                let (other, used) = pick(&self.sound, random);
                other[*pick(used, random)..].iter().take(random.usize(1..32)).copied().collect()
            }
            _ => pick(PATCHES, random).to_vec(),
        }
    }
}

fn pick<'a, T>(among: &'a [T], random: &mut Rng) -> &'a T {
    &among[random.usize(..among.len())]
}

fn word_at(bytes: &[u8], at: usize) -> Range<usize> {
    let is_letter = |byte: &&u8| byte.is_ascii_alphanumeric();
    let before = bytes[..at].iter().rev().take_while(is_letter).count();
    at - before..at + bytes[at..].iter().take_while(is_letter).count()
}
