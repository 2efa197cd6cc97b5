//! Each kind of fault is planted in a small parser, and must be found.

use std::hint::black_box;

use super::*;

/// Reads `NAME=NUMBER`, and hands the number to `use_it`.
fn fuzz_with(patience: Duration, use_it: fn(u32)) {
    Fuzzer { patience, ..Fuzzer::text("sample", &["size=12"]) }.run(move |input| {
        let number = str::from_utf8(input).ok().and_then(|it| it.split_once('=')?.1.parse().ok());
        number.map(use_it).is_some()
    });
}

#[test]
fn a_sound_parser_passes() {
    fuzz_with(Duration::MAX, |_| {});
}

#[test]
#[should_panic = "sample fails"]
fn a_panic_is_found() {
    fuzz_with(Duration::MAX, |number| _ = u16::try_from(number).unwrap());
}

#[test]
#[should_panic = "sample hangs"]
fn a_hang_is_found() {
    fuzz_with(Duration::from_millis(100), |number| {
        if number != 12 {
            loop {
                thread::park();
            }
        }
    });
}

#[test]
#[should_panic = "sample takes too much memory"]
fn a_believed_length_is_found() {
    fuzz_with(Duration::MAX, |length| {
        black_box(Vec::<u8>::with_capacity(length.min(1 << 25) as usize));
    });
}

#[test]
#[should_panic = "takes all inputs or none"]
fn a_test_that_reaches_no_parser_fails() {
    Fuzzer::text("sample", &["size=12"]).run(|_| true);
}
