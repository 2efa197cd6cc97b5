//! Logging of failed requests. A program sees only an errno, so the log holds the cause.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plyfs_overlay::Error;
use rustix::io::Errno;

use crate::protocol::Kind;

/// A program that retries must not fill the disk with the log.
const LINES_PER_WINDOW: u32 = 20;
const WINDOW: Duration = Duration::from_secs(10);

/// Errors that mean trouble with the host rather than with the request.
const ALWAYS_LOGGED: [Errno; 5] =
    [Errno::IO, Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::DQUOT];

#[derive(Default)]
pub(super) struct Failures {
    window: Mutex<Option<(Instant, u32)>>,
    /// When the last cause was logged. The kernel repeats a read that fails.
    last: Mutex<Option<(Instant, String)>>,
}

impl Failures {
    pub(super) fn log(&self, kind: Kind, error: &Error) {
        if error.cause().is_none()
            && !ALWAYS_LOGGED.contains(&Errno::from_raw_os_error(error.errno()))
        {
            return tracing::debug!("failed: {error}");
        }
        if let Some(cause) = error.cause().filter(|_| kind == Kind::Read) {
            let mut last = self.last.lock();
            if last.as_ref().is_some_and(|(at, same)| same == cause && at.elapsed() < WINDOW) {
                return;
            }
            *last = Some((Instant::now(), cause.into()));
        }
        let mut window = self.window.lock();
        let (start, lines) =
            window.filter(|(start, _)| start.elapsed() < WINDOW).unwrap_or((Instant::now(), 0));
        *window = Some((start, lines.saturating_add(1)));
        drop(window);
        if lines < LINES_PER_WINDOW {
            tracing::warn!("{} failed: {error}", kind.name());
        } else if lines == LINES_PER_WINDOW {
            tracing::warn!("further failures are not logged for up to {} s", WINDOW.as_secs());
        }
    }
}
