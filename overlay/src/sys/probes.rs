//! Static probe points (USDT), for the scripts in `bench/trace`. Their names and arguments are kept
//! stable. Until a tracer attaches, each costs one test of a flag; outside Linux they are left out.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// `plyfs:copy_up`: the path in the merged tree, its length, and the size of the data brought up.
/// The log has the same at the level `debug`.
#[inline(never)]
pub(crate) fn copied_up(path: impl Fn() -> PathBuf, size: u64) {
    tracing::debug!("copied up {:?} with {size} bytes", path());
    let (mut bytes, length);
    probe::probe_lazy!(
        plyfs,
        copy_up,
        {
            bytes = path().into_os_string().into_vec();
            length = bytes.len();
            bytes.push(0);
            bytes.as_ptr()
        },
        length,
        size
    );
}
