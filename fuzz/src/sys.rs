//! Calling libFuzzer, which `ci/fuzz` links in.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{process, ptr, slice};

type Parser<'a> = &'a mut dyn FnMut(&[u8]);

static PARSER: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        test: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

extern "C" fn test(input: *const u8, length: usize) -> c_int {
    // SAFETY: `PARSER` points into the frame of `libfuzzer_passes`, on whose thread libFuzzer calls
    // this, one call at a time and with `length` bytes at an address that is never null.
    let (parse, input) = unsafe {
        (&mut *PARSER.load(Relaxed).cast::<Parser<'_>>(), slice::from_raw_parts(input, length))
    };
    catch_unwind(AssertUnwindSafe(|| parse(input))).map_or_else(|_| process::abort(), |()| 0)
}

/// In a child process, because libFuzzer runs once and then exits. No other test may be running.
pub(crate) fn libfuzzer_passes(words: impl Iterator<Item = String>, mut parse: Parser<'_>) -> bool {
    let words = Vec::from_iter(words.map(|word| CString::new(word).unwrap()));
    let pointers = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain([ptr::null()]));
    let (mut count, mut arguments, mut status) = (words.len() as c_int, pointers.as_ptr(), 0);
    PARSER.store((&raw mut parse).cast(), Relaxed);
    // SAFETY: no other thread works while a test runs alone, and the pointers outlive the calls.
    unsafe {
        match libc::fork() {
            -1 => panic!("cannot fork: {}", std::io::Error::last_os_error()),
            0 => libc::_exit(LLVMFuzzerRunDriver(&mut count, &mut arguments, test)),
            child => libc::waitpid(child, &mut status, 0) == child && status == 0,
        }
    }
}
