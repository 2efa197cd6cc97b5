//! How images travel, and how far they have got.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Platform;

/// The options of an import or an export.
#[derive(Default)]
#[non_exhaustive]
pub struct Transfer<'a> {
    /// The image to import, of several. The default is Linux on this machine's architecture.
    pub platform: Option<Platform>,
    /// Accept any certificate of a registry, and plain HTTP.
    pub insecure: bool,
    /// Ask for a valid certificate even where `registries.conf` calls a registry insecure.
    pub always_verify: bool,
    /// Where registry passwords are, in place of the usual files.
    pub auth_file: Option<PathBuf>,
    /// Called often, from several threads.
    pub progress: Option<&'a (dyn Fn(Progress) + Sync)>,
    /// How long a registry may say nothing, if not the usual time.
    #[cfg(feature = "registry")]
    pub(crate) patience: Option<std::time::Duration>,
    /// Where another process looked for passwords, by its own environment.
    #[cfg(feature = "registry")]
    pub(crate) auth_files: Option<Vec<PathBuf>>,
}

/// How far one layer has got.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Its place in the image, from 1 at the bottom.
    pub layer: usize,
    /// What is being done with it, as a word for users.
    pub step: &'static str,
    /// The bytes so far.
    pub done: u64,
    /// The bytes of the whole step, if that is known.
    pub total: Option<u64>,
    /// This is the step's last report.
    pub ended: bool,
}

/// A stream that reports what passes through it, and fails once `stop` is set.
pub(crate) struct Watched<'a, S> {
    stream: S,
    state: Progress,
    report: Option<&'a (dyn Fn(Progress) + Sync)>,
    stop: &'a AtomicBool,
}

impl<'a> Transfer<'a> {
    pub(crate) fn watch<S>(
        &self,
        stream: S,
        (layer, step): (usize, &'static str),
        total: Option<u64>,
        stop: &'a AtomicBool,
    ) -> Watched<'a, S> {
        let state = Progress { layer, step, done: 0, total, ended: false };
        Watched { stream, state, report: self.progress, stop }
    }
}

impl<S> Watched<'_, S> {
    fn advance(&mut self, count: usize) -> io::Result<usize> {
        self.state.done += count as u64;
        self.report.inspect(|report| report(self.state));
        if self.stop.load(Relaxed) {
            Err(io::Error::other("another layer failed"))
        } else {
            Ok(count)
        }
    }
}

impl<S: Read> Read for Watched<'_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).and_then(|count| self.advance(count))
    }
}

impl<S: Write> Write for Watched<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes).and_then(|count| self.advance(count))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

impl<S> Drop for Watched<'_, S> {
    fn drop(&mut self) {
        self.report.inspect(|report| report(Progress { ended: true, ..self.state }));
    }
}
